// The float32 scales of FP8_1X128 activations and FP8_128X128 weights, on their way from device
// memory to the FP8 kernel's partial sums.
//
// Producers copy them to shared memory, so that consumers never wait for device memory. A row's
// scales are adjacent, so several steps' are copied at once, to a ring that is longer than that of
// the stages. Consumers take them in rounds of four steps.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "kernels/cuda/sm90/scheduler.cuh"

namespace qmm::cuda {

inline constexpr int kRoundSteps = 4;
// The tensor cores of several warpgroups use nearly all of shared memory's bandwidth, and a copy
// costs an access for each row, however many steps it has. So their copies are longer.
inline constexpr int kLongCopySteps = 2 * kRoundSteps;

QMM_DEVICE bool IsNormal(float product) {
  return ToBits(product) - ToBits(0x1p-126f) < kF32InfinityBits - ToBits(0x1p-126f);
}

// One step's scales for a tile of kM rows and kN columns, in kSlices slices of weights.
template <int kM, int kN, int kSlices>
struct StepScales {
  // A group of this many columns never spans two blocks of weights, wherever the tile is.
  static constexpr int kGroupCols = std::gcd(kN / kSlices, 128);
  static constexpr int kGroups = kN / kGroupCols;

  // The rows r and r + 8 of every 16 are adjacent, as one lane needs both.
  static constexpr int RowAt(uint32_t place) {
    return place / 16 * 16 + place % 2 * 8 + place % 16 / 2;
  }

  // Whether the product of any of kRows rows' scales, from `first_row`, with the weights' is a
  // normal number, in each of a round's steps. Each of the four lanes that share rows calls this on
  // one step. It is enough to try the least and the greatest, whose bits are in the same order.
  template <int kRows>
  QMM_DEVICE bool AreUsual(int first_row) const {
    constexpr int kWords = std::min(kRows / 8, 4);
    struct alignas(4 * kWords) Vector {
      uint32_t word[kWords];
    };
    const auto* vectors = reinterpret_cast<const Vector*>(of_rows + first_row);
    uint32_t least = UINT32_MAX;
    uint32_t greatest = 0;
    QMM_UNROLL
    for (int i = 0; i < kRows / kWords; i += 8) {
      const Vector vector = vectors[i + LaneIndex() / 4 % 2 * 4 + LaneIndex() / 8];
      QMM_UNROLL
      for (const uint32_t bits : vector.word) {
        least = min(least, bits);
        greatest = max(greatest, bits);
      }
    }
    bool usual = true;
    QMM_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      // One group in every 128 columns, and the last, meet every block of weights in the tile.
      if (group * kGroupCols % 128 != 0 && group < kGroups - 1) continue;
      const float b = of_groups[group];
      usual &= IsNormal(FromBits(least) * b) & IsNormal(FromBits(greatest) * b);
    }
    return __all_sync(~0u, usual);
  }

  alignas(16) float of_rows[kM];
  // Padded to an odd number of 16 bytes in all, which puts a copy's steps in different banks.
  float of_groups[kGroups < 4 ? 3 : 11];
  int round_is_usual;  // in a round's first step, if a producer has checked it
};

// How many StepScales a ring of `stages` stages needs, when copies reach `lead` steps from the
// start of the stage that is being loaded.
constexpr int ScaleRingSteps(int stages, int steps_per_stage, int lead) {
  return (stages - 1) * steps_per_stage + lead;
}

// Starts copying kCount steps from `first_step`, to the ring from `slot` on. kThreads threads call
// it. Past the matrices' edges, the last scales stand in.
template <int kCount, int kThreads, int kM, int kN, int kSlices, size_t kSlots, typename Scheduler>
QMM_DEVICE void CopyScales(const Scheduler& scheduler, const Tile<kSlices>& tile,
                           const typename Scheduler::Loader& loader, int first_step,
                           std::array<StepScales<kM, kN, kSlices>, kSlots>& ring, int slot,
                           uint32_t thread) {
  using Scales = StepScales<kM, kN, kSlices>;
  const int step = first_step + thread % kCount;
  if (step >= tile.end_step) return;
  slot += thread % kCount;
  Scales& to = ring[slot < kSlots ? slot : slot - kSlots];
  const int first = thread / kCount;
  QMM_UNROLL
  for (int i = 0; i < Scales::kGroups; i += kThreads / kCount) {
    const int col = (first + i) * Scales::kGroupCols;
    if (col >= kN) break;
    const WeightsSlice slice = col < kN / kSlices ? tile.slices[0] : tile.slices[kSlices - 1];
    const int block = min(slice.row + col % (kN / kSlices), scheduler.n - 1) / 128;
    CpAsync4(&to.of_groups[first + i], static_cast<const float*>(slice.matrix->data) +
                                           scheduler.layout.FloatScaleIndex(block, step));
  }
  const char* of_step = static_cast<const char*>(scheduler.a.block_scales) + step * sizeof(float);
  int first_row = Scales::RowAt(first);
  // Otherwise the compiler keeps every row's number from copy to copy, for which it lacks room.
  asm volatile("" : "+r"(first_row), "+l"(of_step));
  QMM_UNROLL
  for (int i = 0; i < kM; i += kThreads / kCount) {
    const uint64_t offset = loader.ScalesOffset(first_row, Scales::RowAt(i));
    CpAsync4(&to.of_rows[first + i], reinterpret_cast<const float*>(of_step + offset));
  }
}

// One StepScales' scales for a lane's two rows.
template <typename Scales>
class StepFactors {
 public:
  // `warp_row` is the first of the warp's 16 rows within the tile.
  QMM_DEVICE void Load(const Scales& scales, int warp_row) {
    constexpr int kM = std::extent_v<decltype(scales.of_rows)>;
    a_ = *reinterpret_cast<const float2*>(&scales.of_rows[warp_row % kM + LaneIndex() / 4 * 2]);
    QMM_UNROLL
    for (int group = 0; group < Scales::kGroups; ++group) b_[group] = scales.of_groups[group];
  }

  // For element `i` of a fragment: sum + partial * (a * b), or sum + (partial * a) * b where a * b
  // has lost digits or overflowed.
  template <bool kUsual>
  QMM_DEVICE float Add(int i, float partial, float sum) const {
    const float a = i / 2 % 2 == 0 ? a_.x : a_.y;
    const float b = b_[2 * i / Scales::kGroupCols];
    if (kUsual) return fmaf(partial, a * b, sum);
    const bool apart = !IsNormal(a * b);
    return fmaf(partial * (apart ? a : 1.0f), apart ? b : a * b, sum);
  }

 private:
  float2 a_;
  float b_[Scales::kGroups];
};

}  // namespace qmm::cuda
