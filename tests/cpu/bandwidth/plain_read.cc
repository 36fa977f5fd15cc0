#include "tests/cpu/bandwidth/plain_read.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "kernels/base/host.h"
#include "kernels/cpu/kernels.h"

namespace qmm::cpu {
namespace {

constexpr int64_t kTaskBytes = 256 << 10;
// Keeps the streams out of each other's sets of the cache.
constexpr int64_t kStreamSkew = 9 * kCacheLine;
constexpr int64_t kPrefetchDistance = 4096;

// The values are the localities of __builtin_prefetch.
enum PrefetchTo { kNowhere = 0, kL2 = 2, kL1 = 3 };

// One word brings its whole cache line. Each stream goes through its own part of the memory, and
// goes on in the next task where it stopped in this one.
template <int kStreams, PrefetchTo kCache>
uint64_t ReadTask(const uint8_t* memory, int64_t bytes, int64_t task) {
  constexpr int64_t kLength = kTaskBytes / kStreams;
  const int64_t stride = bytes / kStreams + kStreamSkew;
  uint64_t sum = 0;
  for (int64_t at = task * kLength; at < (task + 1) * kLength; at += kCacheLine) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint8_t* line = memory + stream * stride + at;
      if (kCache != kNowhere) {
        __builtin_prefetch(line + kPrefetchDistance / (kCache == kL1 ? kStreams : 1), 0, kCache);
      }
      uint64_t word;
      std::memcpy(&word, line, sizeof word);
      sum += word;
    }
  }
  return sum;
}

constexpr auto kMethods = std::to_array<PlainRead::Method>({
    {"1 stream", ReadTask<1, kNowhere>},
    {"2 streams", ReadTask<2, kNowhere>},
    {"4 streams", ReadTask<4, kNowhere>},
    {"8 streams", ReadTask<8, kNowhere>},
    {"1 stream, prefetch to L1", ReadTask<1, kL1>},
    {"2 streams, prefetch to L1", ReadTask<2, kL1>},
    {"4 streams, prefetch to L1", ReadTask<4, kL1>},
    {"8 streams, prefetch to L1", ReadTask<8, kL1>},
    {"1 stream, prefetch to L2", ReadTask<1, kL2>},
    {"2 streams, prefetch to L2", ReadTask<2, kL2>},
    {"4 streams, prefetch to L2", ReadTask<4, kL2>},
    {"8 streams, prefetch to L2", ReadTask<8, kL2>},
});

}  // namespace

PlainRead::PlainRead(int64_t bytes) : bytes_(RoundUp(bytes, kTaskBytes)), pool_(UsableCpus()) {
  const int64_t with_skews = bytes_ + kTaskBytes;
  memory_.Reserve(with_skews);
  // Pages that were never written, or that are alike, may all be one page of the machine.
  const auto fill = [this](int64_t task, int /*thread*/) {
    constexpr int64_t kWords = kTaskBytes / sizeof(int64_t);
    for (int64_t i = task * kWords; i < (task + 1) * kWords; ++i) memory_.as<int64_t>()[i] = i;
  };
  pool_.ParallelFor(with_skews / kTaskBytes, fill, /*shares=*/true);
}

void PlainRead::Run(const Method& method) {
  const auto read = [&](int64_t task, int /*thread*/) {
    [[maybe_unused]] const volatile uint64_t kept =
        method.read(memory_.as<uint8_t>(), bytes_, task);
  };
  pool_.ParallelFor(bytes_ / kTaskBytes, read, /*shares=*/true);
}

const PlainRead::Method& PlainRead::FindFastest() {
  using Clock = std::chrono::steady_clock;
  constexpr int kTries = 5;
  std::array<std::array<Clock::duration, kTries>, kMethods.size()> times;
  for (int turn = 0; turn < kTries; ++turn) {
    for (size_t i = 0; i < kMethods.size(); ++i) {
      const Clock::time_point start = Clock::now();
      Run(kMethods[i]);
      times[i][turn] = Clock::now() - start;
    }
  }
  for (auto& tries : times) std::ranges::sort(tries);
  const auto median = [](const auto& tries) { return tries[kTries / 2]; };
  return kMethods[std::ranges::min_element(times, {}, median) - times.begin()];
}

}  // namespace qmm::cpu
