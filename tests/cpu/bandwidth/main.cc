// qmm-cpu-bandwidth: times one token of a dense product and of each routed layer in turns with a
// plain read of memory, and prints a line of JSON for each round. kernels/tools/bench/cpu_peers.py
// runs it.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "kernels/base/command_line.h"
#include "kernels/base/status_macros.h"
#include "kernels/plugin/loader.h"
#include "tests/cpu/bandwidth/one_token.h"
#include "tests/cpu/bandwidth/plain_read.h"

ABSL_FLAG(std::vector<std::string>, plugin_arg, {},
          "Settings as cpu.KEY=VALUE, separated by commas");
ABSL_FLAG(int, rounds, 15, "How many turns each side takes");

namespace qmm::cpu {
namespace {

// In GB/s, over one turn. The first call only wakes the threads.
absl::StatusOr<double> RateOf(int64_t bytes, absl::FunctionRef<absl::Status()> call) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kTurn(20);
  QMM_RETURN_IF_ERROR(call());
  const Clock::time_point start = Clock::now();
  for (int calls = 1;; ++calls) {
    QMM_RETURN_IF_ERROR(call());
    const std::chrono::duration<double, std::nano> elapsed = Clock::now() - start;
    if (elapsed >= kTurn) return calls * bytes / elapsed.count();
  }
}

absl::Status Race(const std::string& label, int64_t bytes, absl::FunctionRef<absl::Status()> call,
                  PlainRead& plain) {
  const PlainRead::Method& method = plain.FindFastest();
  const auto read = [&] {
    plain.Run(method);
    return absl::OkStatus();
  };
  for (int round = 0; round < absl::GetFlag(FLAGS_rounds); ++round) {
    QMM_ASSIGN_OR_RETURN(const double peer, RateOf(plain.bytes(), read));
    QMM_ASSIGN_OR_RETURN(const double own, RateOf(bytes, call));
    std::cout << absl::StrFormat(R"({"row": "%s", "qmm": %.2f, "read": %.2f, "method": "%s"})",
                                 label, own, peer, std::string(method.name))
              << '\n'
              << std::flush;
  }
  return absl::OkStatus();
}

absl::Status RaceProduct(FormatPair pair, Stream& stream, bench::Operands& operands,
                         PlainRead& plain) {
  const Matrix like = {.format = pair.weights, .rows = 14336, .cols = 4096};
  QMM_ASSIGN_OR_RETURN(const auto weights, operands.Pack(like, operands.CopiesFor(like)));
  QMM_ASSIGN_OR_RETURN(const auto a, operands.Random({.rows = 1, .cols = like.cols}));
  QMM_ASSIGN_OR_RETURN(const auto output, operands.Random({.rows = 1, .cols = like.rows}));
  const GemmSegment segment = {
      .a = a.matrices[0], .quantize = {pair.activations}, .output = output.matrices[0]};
  size_t calls = 0;
  const auto call = [&] {
    QMM_RETURN_IF_ERROR(stream.Gemm({weights[calls++ % weights.size()].get(), {&segment, 1}}));
    return stream.Synchronize();
  };
  const std::string label =
      absl::StrFormat("1x%dx%d %s:%s", like.rows, like.cols, std::string(Name(pair.activations)),
                      std::string(Name(pair.weights)));
  return Race(label, like.value_bytes() + like.scale_bytes(), call, plain);
}

absl::Status RaceAll() {
  if (absl::GetFlag(FLAGS_rounds) < 1)
    return absl::InvalidArgumentError("--rounds must be 1 or more");
  const int64_t rotation_bytes = std::max<int64_t>(2 * sysconf(_SC_LEVEL3_CACHE_SIZE), 512 << 20);
  QMM_ASSIGN_OR_RETURN(const StartedBackend cpu,
                       LoadBackend("cpu", "", absl::GetFlag(FLAGS_plugin_arg)));
  QMM_ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, cpu.backend->CreateStream());
  QMM_ASSIGN_OR_RETURN(const std::vector<bench::Row> rows,
                       bench::Suite("layers", DeviceKind::kCpu));
  std::cerr << "# " << cpu.backend->info().device << '\n';
  bench::Operands operands(*cpu.backend, *stream, rotation_bytes);
  PlainRead plain(rotation_bytes);
  for (const FormatPair pair :
       {FormatPair{Format::kFp8_1x128, Format::kFp8_128x128},
        FormatPair{Format::kDense, Format::kMxFp4}, FormatPair{Format::kDense, Format::kNvFp4}}) {
    QMM_RETURN_IF_ERROR(RaceProduct(pair, *stream, operands, plain));
  }
  for (const bench::Row& row : rows) {
    if (row.layer->experts == 1 || row.shapes.front().m > 1) continue;
    QMM_ASSIGN_OR_RETURN(OneToken token, OneToken::Create(*stream, operands, row, rotation_bytes));
    QMM_RETURN_IF_ERROR(Race(row.label(), token.bytes(), [&] { return token.Call(); }, plain));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace qmm::cpu

int main(int argc, char** argv) {
  absl::Status status = qmm::ParseFlags(
      "qmm-cpu-bandwidth", "Times one token in turns with a plain read of memory.", argc, argv);
  if (status.ok()) status = qmm::cpu::RaceAll();
  if (status.ok()) return 0;
  std::cerr << "qmm-cpu-bandwidth: " << status.message() << '\n';
  return 1;
}
