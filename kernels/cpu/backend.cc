#include "kernels/cpu/backend.h"

#include <cstdlib>
#include <cstring>
#include <new>
#include <string>
#include <system_error>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/host.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/feed_forward.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quantize.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/weights.h"

namespace qmm::cpu {
namespace {

constexpr int kMaxThreads = 1024;

absl::Status Attempt(const char* what, absl::FunctionRef<void()> work) {
  try {
    work();
    return absl::OkStatus();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(absl::StrCat("not enough host memory to ", what));
  }
}

// Every call does its work before it returns.
class CpuStream final : public Stream {
 public:
  CpuStream(const Kernels& kernels, ThreadPool& pool, WeightMemory& weight_memory)
      : kernels_(kernels),
        pool_(pool),
        weight_memory_(weight_memory),
        quantizer_(kernels.convert, pool),
        operands_(kernels),
        multiplier_(kernels, pool.threads()),
        gemm_(kernels, pool, operands_, multiplier_),
        feed_forward_(kernels, pool, operands_, multiplier_) {}

  absl::Status Quantize(std::span<const QuantizeSegment> segments) override {
    return Attempt("quantize", [&] { quantizer_.Run(segments); });
  }

  absl::Status Dequantize(const Matrix& input, const Matrix& output) override {
    cpu::Dequantize(kernels_.convert, pool_, input, output);
    return absl::OkStatus();
  }

  absl::Status Gemm(const GemmBatch& batch) override {
    return Attempt("multiply", [&] { gemm_.Run(batch); });
  }

  absl::StatusOr<std::unique_ptr<Layer>> PrepareLayer(const LayerSource& source) override {
    return std::make_unique<CpuLayer>(source);
  }

  absl::Status FeedForward(const FeedForwardBatch& batch) override {
    const LayerSource& layer = static_cast<const CpuLayer&>(*batch.layer).source();
    return Attempt("run the layer", [&] { feed_forward_.Run(layer, batch.segments); });
  }

  absl::Status Copy(Buffer to, Buffer from, int64_t bytes) override {
    constexpr int64_t kStep = 4 << 20;
    pool_.ParallelFor(CeilDiv(bytes, kStep), [&](int64_t task, int /*thread*/) {
      const int64_t at = task * kStep;
      std::memcpy(static_cast<char*>(to.data) + at, static_cast<const char*>(from.data) + at,
                  std::min(kStep, bytes - at));
    });
    return absl::OkStatus();
  }

  absl::Status Synchronize() override {
    pool_.Yield();
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Weights>> PackWeights(const WeightsSource& source) override {
    std::unique_ptr<Weights> weights;
    QMM_RETURN_IF_ERROR(Attempt("hold the weights", [&] {
      weights = std::make_unique<PackedWeights>(kernels_, pool_, source, weight_memory_);
    }));
    return weights;
  }

 private:
  const Kernels& kernels_;
  ThreadPool& pool_;
  WeightMemory& weight_memory_;
  Quantizer quantizer_;
  Operands operands_;
  Multiplier multiplier_;
  GemmRunner gemm_;
  FeedForwardRunner feed_forward_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int threads)
      : kernels_(kernels),
        pool_(threads),
        // One call keeps every thread busy, and calls that wait for it become a batch.
        info_{.device = absl::StrCat(ProcessorName(), " (", std::string(kernels.name), ", ",
                                     threads, threads == 1 ? " thread)" : " threads)"),
              .kind = DeviceKind::kCpu,
              .streams = 1,
              .formats = {kFormats.begin(), kFormats.end()},
              .pairs = {kFormatPairs.begin(), kFormatPairs.end()}} {}

  const BackendInfo& info() const override { return info_; }

  absl::StatusOr<int64_t> FreeBytes() override { return AvailableMemory(); }
  int64_t ScratchBytes() const override { return ScratchTally::Total(); }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    return std::make_unique<CpuStream>(kernels_, pool_, weight_memory_);
  }

  absl::StatusOr<Buffer> Allocate(Memory memory, int64_t bytes) override {
    if (memory == Memory::kDevice) {
      return absl::UnimplementedError("the cpu back end has no device memory");
    }
    Buffer buffer = {.memory = memory};
    QMM_RETURN_IF_ERROR(
        Attempt("allocate a buffer", [&] { buffer.data = AllocateAligned(bytes); }));
    return buffer;
  }

  void Free(Buffer buffer) override { std::free(buffer.data); }

 private:
  const Kernels& kernels_;
  ThreadPool pool_;
  WeightMemory weight_memory_;
  const BackendInfo info_;
};

absl::StatusOr<int> ChooseThreads(const PluginArgs& args) {
  const auto given = args.find("threads");
  if (given == args.end()) return std::min(UsableCpus(), kMaxThreads);
  int threads = 0;
  if (absl::SimpleAtoi(given->second, &threads) && threads >= 1 && threads <= kMaxThreads) {
    return threads;
  }
  return absl::InvalidArgumentError(absl::StrCat("cpu.threads is \"", absl::CEscape(given->second),
                                                 "\"; expected 1 to ", kMaxThreads));
}

absl::StatusOr<const Kernels*> ChooseKernels(const PluginArgs& args) {
  const std::span<const Kernels> supported = SupportedKernels();
  if (supported.empty()) return absl::UnavailableError("the cpu back end needs SSSE3 or better");
  const auto given = args.find("simd");
  if (given == args.end()) return &supported.front();
  std::string names;
  for (const Kernels& kernels : supported) {
    if (kernels.name == given->second) return &kernels;
    names.append(names.empty() ? "" : ", ").append(kernels.name);
  }
  return absl::InvalidArgumentError(absl::StrCat("cpu.simd is \"", absl::CEscape(given->second),
                                                 "\"; this processor runs ", names));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const PluginArgs& args) {
  QMM_ASSIGN_OR_RETURN(const int threads, ChooseThreads(args));
  QMM_ASSIGN_OR_RETURN(const Kernels* kernels, ChooseKernels(args));
  try {
    return std::make_unique<CpuBackend>(*kernels, threads);
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start ", threads, " threads (see cpu.threads): ", error.what()));
  }
}

}  // namespace qmm::cpu
