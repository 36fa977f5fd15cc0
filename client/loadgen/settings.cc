#include "client/loadgen/settings.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/flags/connection_flags.h"
#include "kernels/base/status_macros.h"

using List = std::vector<std::string>;
constexpr int kDefaultTopK = 2;

ABSL_FLAG(List, shape, {},
          "Products as MxNxK, for Quantize MxK, or for FeedForward TOKENSxINTERMEDIATExHIDDEN, "
          "each with an optional @SHARE of the mix; "
          "1x4096x4096 if there is no preset either");
ABSL_FLAG(List, preset, {},
          "A model's layers as a dependent chain: MODEL-decode or MODEL-prefill, with an optional "
          ":TOKENS. The models are smollm2-135m, qwen2.5-7b, llama3-8b and llama3-70b, and with "
          "experts granite-1b, qwen3-30b, gpt-oss-20b and gpt-oss-120b");
ABSL_FLAG(
    std::string, layers, "2",
    "Decoder blocks in a preset's chain, each with weights of its own, or all for the whole model");
ABSL_FLAG(List, rpc, {"gemm"}, "Any of gemm, quantize and feed_forward");
ABSL_FLAG(int, experts, 0, "For --rpc=feed_forward: the experts in a layer, or 0 for a dense one");
ABSL_FLAG(int, top_k, kDefaultTopK, "How many of --experts each token chooses");
ABSL_FLAG(List, format, {"fp8_row"},
          "The weights' formats, ACTIVATIONS:WEIGHTS pairs such as bf16:mxfp4, or all");
ABSL_FLAG(List, transport, {"auto"}, "Any of auto, unary, stream, shm, device and channel");
ABSL_FLAG(std::string, dtype, "bf16", "The inputs' type: f32, f16 or bf16");
ABSL_FLAG(std::string, output_dtype, "bf16", "The products' type");
ABSL_FLAG(std::string, priority, "normal", "low, normal or high");
ABSL_FLAG(uint64_t, seed, 1, "Seeds the tensors, the mix and the arrivals");

ABSL_FLAG(List, concurrency, {},
          "Closed loop: how many callers, 1 by default. A list, or FIRST..LAST in doubling steps, "
          "is a sweep");
ABSL_FLAG(bool, blocking, false, "Closed loop: each caller is a thread that makes blocking calls");
ABSL_FLAG(bool, stagger, false,
          "Closed loop: the callers begin at evenly spaced layers of a preset");
ABSL_FLAG(List, rate, {}, "Open loop: requests a second, or a sweep as for --concurrency");
ABSL_FLAG(std::string, arrival, "constant",
          "How an open loop spaces requests: constant or poisson");
ABSL_FLAG(int, max_in_flight, 4096, "An open loop falls behind rather than pass this");
ABSL_FLAG(absl::Duration, max_p99, absl::ZeroDuration(),
          "Search for the highest rate whose p99 is within this");
ABSL_FLAG(absl::Duration, warmup, absl::Seconds(1), "Unmeasured time before each point");
ABSL_FLAG(absl::Duration, duration, absl::Seconds(10), "Measured time at each point");

ABSL_FLAG(absl::Duration, timeout, absl::Seconds(60), "Each call's deadline");
ABSL_FLAG(int, max_attempts, 8, "Attempts at each call; 1 shows every refusal as an error");
ABSL_FLAG(int, connections, 4, "The most connections to each server");
ABSL_FLAG(int, threads, 0, "Threads that receive answers; 0 chooses by the machine");

ABSL_FLAG(double, verify_budget, 0.02,
          "The share of one core to spend on checking answers against the reference");
ABSL_FLAG(double, cancel_fraction, 0, "The share of requests to cancel or give a tight deadline");
ABSL_FLAG(absl::Duration, churn_interval, absl::ZeroDuration(),
          "Replace some weights under the load, and add and delete others, this often");
ABSL_FLAG(List, tolerate, {},
          "Error codes, such as resource_exhausted, to count without failing the run");

ABSL_FLAG(std::string, progress, "auto", "Show a progress line: on, off, or auto for a terminal");
ABSL_FLAG(std::string, json, "", "A file for the results as JSON");
ABSL_FLAG(std::string, csv, "", "A file for the results as CSV, a row for each point");
ABSL_FLAG(std::string, html, "", "A file for a self-contained report with plots");

namespace qmm::loadgen {
namespace {

constexpr int64_t kMaxExtent = 1 << 30;
constexpr int kMaxInFlight = 1 << 16;
constexpr int kMaxThreads = 1024;
constexpr double kMaxRate = 1e7;
constexpr int64_t kPrefillTokens = 2048;

constexpr Route kRoutes[] = {{"auto", Transport::kAuto, Placement::kPrivate},
                             {"unary", Transport::kUnary, Placement::kPrivate},
                             {"stream", Transport::kStream, Placement::kPrivate},
                             {"shm", Transport::kAuto, Placement::kShared},
                             {"device", Transport::kAuto, Placement::kDevice},
                             {"channel", Transport::kChannel, Placement::kShared}};

std::string Normalize(const std::string& text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
}

// Each parser takes normalized text, and returns nothing if that is not what it reads.
std::optional<int64_t> ParseExtent(const std::string& text) {
  int64_t extent = 0;
  if (!absl::SimpleAtoi(text, &extent) || extent < 1 || extent > kMaxExtent) return std::nullopt;
  return extent;
}

std::optional<double> ParsePositive(const std::string& text, double most) {
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || !(value >= 1e-6 && value <= most)) return std::nullopt;
  return value;
}

std::optional<GemmShape> ParseShape(const std::string& text) {
  const List parts = absl::StrSplit(text, '@');
  const auto share = parts.size() == 1 ? 1.0 : ParsePositive(parts[1], 1e9);
  std::vector<int64_t> extents;
  for (const std::string& item : List(absl::StrSplit(parts[0], 'x'))) {
    extents.push_back(ParseExtent(item).value_or(0));
  }
  if (!share || parts.size() > 2 || std::ranges::count(extents, 0) != 0) return std::nullopt;
  if (extents.size() == 2) return GemmShape{extents[0], 0, extents[1], *share};
  if (extents.size() == 3) return GemmShape{extents[0], extents[1], extents[2], *share};
  return std::nullopt;
}

std::optional<Preset> ParsePreset(const std::string& text) {
  const List parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const size_t dash = parts[0].rfind('-');
  const std::string name = parts[0].substr(0, dash);
  const bool decode = parts[0] == name + "-decode";
  const auto tokens = parts.size() == 2 ? ParseExtent(parts[1]) : decode ? 1 : kPrefillTokens;
  if (!tokens || (!decode && parts[0] != name + "-prefill")) return std::nullopt;
  const Model* model = FindModel(name);
  if (model == nullptr) return std::nullopt;
  return Preset{text, model, *tokens, decode};
}

std::optional<int> ParseLayers(const std::string& text) {
  const auto layers = ParseExtent(text);
  if (!layers || *layers > 256) return std::nullopt;
  return static_cast<int>(*layers);
}

// One name means those weights, with the activations that usually go with them.
std::optional<FormatPair> ParsePair(const std::string& text) {
  const List names = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const std::optional<Format> first = ParseFormat(names.front());
  const std::optional<Format> weights = ParseFormat(names.back());
  if (!first || weights.value_or(Format::kDense) == Format::kDense) return std::nullopt;
  if (names.size() == 1 && first == Format::kFp8_128x128) return {{Format::kFp8_1x128, *weights}};
  if (names.size() == 1 && first == Format::kNvFp4_16x16) return {{Format::kNvFp4, *weights}};
  return {{*first, *weights}};
}

std::optional<Route> ParseRoute(const std::string& text) {
  const auto* route = std::ranges::find(kRoutes, text, &Route::name);
  return route != std::end(kRoutes) ? std::optional(*route) : std::nullopt;
}

std::optional<absl::StatusCode> ParseCode(const std::string& text) {
  for (int number = 1; number <= static_cast<int>(absl::StatusCode::kUnauthenticated); ++number) {
    const auto code = static_cast<absl::StatusCode>(number);
    if (Normalize(absl::StatusCodeToString(code)) == text) return code;
  }
  return std::nullopt;
}

// A parser of one of a few words, to its position among them.
auto OneOf(List words) {
  return [words = std::move(words)](const std::string& text) -> std::optional<int> {
    const auto word = std::ranges::find(words, text);
    return word != words.end() ? std::optional<int>(word - words.begin()) : std::nullopt;
  };
}

// A parser of a number, or of FIRST..LAST.
auto Sweep(double most, bool whole) {
  return [=](const std::string& text) -> std::optional<std::vector<double>> {
    const List ends = absl::StrSplit(text, absl::MaxSplits("..", 1));
    const auto first = ParsePositive(ends.front(), most);
    const auto last = ParsePositive(ends.back(), most);
    if (!first || !last || *first > *last) return std::nullopt;
    if (whole && (*first != std::floor(*first) || *last != std::floor(*last))) return std::nullopt;
    std::vector<double> values = {*first};
    while (values.back() < *last) values.push_back(std::min(2 * values.back(), *last));
    return values;
  };
}

// Collects the first complaint, so that reading a flag takes one line.
class Reader {
 public:
  void Require(bool holds, const char* message) {
    if (!holds) status_.Update(absl::InvalidArgumentError(message));
  }

  template <typename Parse>
  auto One(const char* flag, const std::string& text, const Parse& parse, const char* expected) {
    auto value = parse(Normalize(text));
    if (!value) {
      status_.Update(absl::InvalidArgumentError(absl::StrCat(
          "--", flag, ": expected ", expected, ", got \"", absl::CHexEscape(text), "\"")));
      value.emplace();
    }
    return *value;
  }

  template <typename Parse>
  auto Each(const char* flag, const List& items, const Parse& parse, const char* expected) {
    std::vector<decltype(One(flag, "", parse, expected))> values;
    values.reserve(items.size());
    for (const std::string& item : items) values.push_back(One(flag, item, parse, expected));
    return values;
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

Mix ReadMix(Reader& read) {
  using absl::GetFlag;
  Mix mix = {.experts = GetFlag(FLAGS_experts), .seed = GetFlag(FLAGS_seed)};
  mix.shapes = read.Each("shape", GetFlag(FLAGS_shape), ParseShape,
                         "MxNxK or MxK, of 1 to 2^30 each, and an optional @SHARE");
  mix.presets =
      read.Each("preset", GetFlag(FLAGS_preset), ParsePreset,
                "smollm2-135m, qwen2.5-7b, llama3-8b, llama3-70b, granite-1b, qwen3-30b, "
                "gpt-oss-20b or gpt-oss-120b, then -decode or -prefill, and an optional :TOKENS");
  if (mix.shapes.empty() && mix.presets.empty()) mix.shapes.push_back({1, 4096, 4096});
  for (const int rpc :
       read.Each("rpc", GetFlag(FLAGS_rpc), OneOf({"gemm", "quantize", "feed_forward"}),
                 "gemm, quantize or feed_forward")) {
    mix.rpcs.push_back(static_cast<Rpc>(rpc));
  }
  const List formats = GetFlag(FLAGS_format);
  if (formats.size() != 1 || Normalize(formats[0]) != "all") {
    mix.pairs = read.Each("format", formats, ParsePair,
                          "all, a format (fp8_tensor, fp8_row, fp8_1x128, fp8_128x128, mxfp8, "
                          "mxfp4, nvfp4, nvfp4_16x16) or ACTIVATIONS:WEIGHTS");
  }
  mix.routes = read.Each("transport", GetFlag(FLAGS_transport), ParseRoute,
                         "auto, unary, stream, shm, device or channel");
  mix.dtype = read.One("dtype", GetFlag(FLAGS_dtype), ParseDType, "f32, f16 or bf16");
  mix.output_dtype =
      read.One("output_dtype", GetFlag(FLAGS_output_dtype), ParseDType, "f32, f16 or bf16");
  mix.priority =
      static_cast<Priority>(1 + read.One("priority", GetFlag(FLAGS_priority),
                                         OneOf({"low", "normal", "high"}), "low, normal or high"));

  const bool feed_forward = std::ranges::count(mix.rpcs, Rpc::kFeedForward) != 0;
  const bool gemm = feed_forward || std::ranges::count(mix.rpcs, Rpc::kGemm) != 0;
  read.Require(mix.experts >= 0 && mix.experts <= 4096, "--experts: expected 0 to 4096");
  read.Require(feed_forward || mix.experts == 0, "--experts needs --rpc=feed_forward");
  if (mix.experts > 0) mix.top_k = GetFlag(FLAGS_top_k);
  read.Require(mix.experts > 0 || GetFlag(FLAGS_top_k) == kDefaultTopK, "--top_k needs --experts");
  read.Require(
      mix.experts <= 0 || (mix.top_k >= 1 && mix.top_k <= std::min<int64_t>(mix.experts, 64)),
      "--top_k: expected 1 to --experts, and at most 64");
  read.Require(!mix.rpcs.empty() && !formats.empty() && !mix.routes.empty(),
               "--rpc, --format and --transport cannot be empty");
  read.Require(!gemm || std::ranges::count(mix.shapes, 0, &GemmShape::n) == 0,
               "--shape: a product needs MxNxK; MxK is for --rpc=quantize");
  read.Require(gemm || mix.presets.empty(), "--preset needs --rpc=gemm or feed_forward");
  if (const std::string layers = GetFlag(FLAGS_layers); Normalize(layers) != "all") {
    mix.layers = read.One("layers", layers, ParseLayers, "1 to 256, or all");
  }
  return mix;
}

void ReadLoads(Reader& read, Settings& settings) {
  using absl::GetFlag;
  for (const auto& sweep :
       read.Each("concurrency", GetFlag(FLAGS_concurrency), Sweep(kMaxInFlight, /*whole=*/true),
                 "a whole number from 1 to 65536, or FIRST..LAST")) {
    for (const double callers : sweep) settings.loads.push_back({static_cast<int>(callers)});
  }
  const List rates = GetFlag(FLAGS_rate);
  read.Require(settings.loads.empty() || rates.empty(),
               "--concurrency is a closed loop and --rate an open one; choose one");
  for (const auto& sweep : read.Each("rate", rates, Sweep(kMaxRate, /*whole=*/false),
                                     "a positive number up to 1e7, or FIRST..LAST")) {
    for (const double rate : sweep) settings.loads.push_back({.rate = rate});
  }
  if (GetFlag(FLAGS_max_p99) != absl::ZeroDuration()) settings.max_p99 = GetFlag(FLAGS_max_p99);
  read.Require(!settings.max_p99 || settings.loads.size() <= 1,
               "--max_p99 searches by itself, so it takes no sweep");
  if (settings.loads.empty()) settings.loads.push_back({settings.max_p99 ? 64 : 1});

  settings.poisson = read.One("arrival", GetFlag(FLAGS_arrival), OneOf({"constant", "poisson"}),
                              "constant or poisson") == 1;
  read.Require(!settings.poisson || !rates.empty() || settings.max_p99.has_value(),
               "--arrival needs --rate or --max_p99");
  settings.blocking = GetFlag(FLAGS_blocking);
  settings.stagger = GetFlag(FLAGS_stagger);
  read.Require(!(settings.blocking || settings.stagger) || (rates.empty() && !settings.max_p99),
               "--blocking and --stagger are for a closed loop, so not for --rate or --max_p99");
  const Load most = std::ranges::max(settings.loads, {}, &Load::concurrency);
  read.Require(!settings.blocking || most.concurrency <= kMaxThreads,
               "--blocking: expected a --concurrency of at most 1024");
  settings.max_in_flight = GetFlag(FLAGS_max_in_flight);
  read.Require(settings.max_in_flight >= 1 && settings.max_in_flight <= kMaxInFlight,
               "--max_in_flight: expected 1 to 65536");
}

}  // namespace

absl::Status CheckFlagSyntax(const List& words) {
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    if (!word->starts_with('-') || *word == "-") continue;
    const List parts =
        absl::StrSplit(word->substr(word->starts_with("--") ? 2 : 1), absl::MaxSplits('=', 1));
    const std::string& name = parts[0];
    if (name.starts_with("help") || name == "h" || name == "version" || name == "notls") continue;
    const auto refuse = [&name](const std::string& why) {
      return absl::InvalidArgumentError(absl::StrCat("--", absl::CHexEscape(name), ": ", why));
    };
    absl::CommandLineFlag* flag = absl::FindCommandLineFlag(name);
    if (flag == nullptr) return refuse("there is no such flag; see --help");
    if (parts.size() == 1 && flag->IsOfType<bool>()) continue;
    if (parts.size() == 1 && ++word == words.end()) return refuse("expected a value");
    const std::string& value = parts.size() == 1 ? *word : parts[1];
    std::string ignored;
    // Setting a library's flag, such as --flagfile, does more than store it.
    if (!absl::StrContains(flag->Filename(), "client/") || flag->ParseFrom(value, &ignored))
      continue;
    return refuse(absl::StrCat("expected ",
                               flag->IsOfType<absl::Duration>() ? "a time with a unit, as in 10s"
                               : flag->IsOfType<bool>()         ? "true or false"
                                                                : "a number in range",
                               ", got \"", absl::CHexEscape(value), "\""));
  }
  return absl::OkStatus();
}

absl::StatusOr<Settings> SettingsFromFlags() {
  using absl::GetFlag;
  Reader read;
  Settings settings = {.mix = ReadMix(read),
                       .warmup = GetFlag(FLAGS_warmup),
                       .duration = GetFlag(FLAGS_duration),
                       .verify_budget = GetFlag(FLAGS_verify_budget),
                       .cancel_fraction = GetFlag(FLAGS_cancel_fraction),
                       .json_path = GetFlag(FLAGS_json),
                       .csv_path = GetFlag(FLAGS_csv),
                       .html_path = GetFlag(FLAGS_html)};
  ReadLoads(read, settings);

  const auto within_a_week = [](absl::Duration time) {
    return time >= absl::ZeroDuration() && time <= absl::Hours(7 * 24);
  };
  const absl::Duration churn = GetFlag(FLAGS_churn_interval);
  if (churn != absl::ZeroDuration()) settings.churn_interval = churn;
  read.Require(within_a_week(settings.duration) && settings.duration != absl::ZeroDuration(),
               "--duration: expected a positive time, up to a week");
  read.Require(within_a_week(settings.warmup), "--warmup: expected 0 to a week");
  read.Require(within_a_week(churn), "--churn_interval: expected 0 to a week");
  read.Require(within_a_week(GetFlag(FLAGS_max_p99)), "--max_p99: expected 0 to a week");
  read.Require(settings.verify_budget >= 0 && settings.verify_budget <= 1,
               "--verify_budget: expected 0 to 1");
  read.Require(settings.cancel_fraction >= 0 && settings.cancel_fraction < 1,
               "--cancel_fraction: expected 0 or more, and under 1");
  for (const absl::StatusCode code :
       read.Each("tolerate", GetFlag(FLAGS_tolerate), ParseCode, "a gRPC status code's name")) {
    settings.tolerated.insert(code);
  }
  const int progress = read.One("progress", GetFlag(FLAGS_progress), OneOf({"off", "on", "auto"}),
                                "on, off or auto");
  settings.progress = progress == 1 || (progress == 2 && isatty(STDERR_FILENO));
  QMM_RETURN_IF_ERROR(read.status());

  QMM_ASSIGN_OR_RETURN(settings.client, ClientOptionsFromFlags());
  settings.client.timeout = GetFlag(FLAGS_timeout);
  settings.client.max_attempts = GetFlag(FLAGS_max_attempts);
  settings.client.connections = GetFlag(FLAGS_connections);
  settings.client.threads = GetFlag(FLAGS_threads);
  return settings;
}

}  // namespace qmm::loadgen
