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

#include "kernels/cuda/sm90/scheduler.cuh"

namespace qmm::cuda {

inline constexpr int kRoundSteps = 4;
// The tensor cores of two warpgroups use nearly all of shared memory's bandwidth, and a copy costs
// an access for each row, however many steps it has. So their copies are longer.
inline constexpr int kLongCopySteps = 2 * kRoundSteps;

// One step's scales for a tile of kM rows.
template <int kM>
struct StepScales {
  // The rows r and r + 8 of every 16 are adjacent, as one lane needs both.
  static constexpr int RowAt(uint32_t place) {
    return place / 16 * 16 + place % 2 * 8 + place % 16 / 2;
  }

  alignas(16) float of_rows[kM];
  float of_weights[2];  // of the two blocks that a tile may span
  int round_is_usual;   // in a round's first step, if a producer has checked it
  float padding;        // puts a copy's steps in different banks
};

// How many StepScales a ring of `stages` stages needs, when copies reach `lead` steps from the
// start of the stage that is being loaded.
constexpr int ScaleRingSteps(int stages, int steps_per_stage, int lead) {
  return (stages - 1) * steps_per_stage + lead;
}

// Starts copying kCount steps from `first_step`, to the ring from `slot` on. kThreads threads call
// it. Past the matrices' edges, the last scales stand in.
template <int kCount, int kThreads, int kM, size_t kSlots, typename Scheduler>
QMM_DEVICE void CopyScales(const Scheduler& scheduler, const Tile<Scheduler::kSlices>& tile,
                           const typename Scheduler::Loader& loader, int first_step,
                           std::array<StepScales<kM>, kSlots>& ring, int slot, uint32_t thread) {
  constexpr int kSlices = Scheduler::kSlices;
  const int step = first_step + thread % kCount;
  if (step >= tile.end_step) return;
  slot += thread % kCount;
  StepScales<kM>& to = ring[slot < kSlots ? slot : slot - kSlots];
  const int first = thread / kCount;
  if (first < 2) {
    const WeightsSlice slice = first == 0 ? tile.slices[0] : tile.slices[kSlices - 1];
    const int block = min(slice.row / 128 + first / kSlices, (scheduler.n - 1) / 128);
    CpAsync4(&to.of_weights[first], static_cast<const float*>(slice.matrix->data) +
                                        scheduler.layout.FloatScaleIndex(block, step));
  }
  const char* of_step = static_cast<const char*>(scheduler.a.block_scales) + step * sizeof(float);
  int first_row = StepScales<kM>::RowAt(first);
  // Otherwise the compiler keeps every row's number from copy to copy, for which it lacks room.
  asm volatile("" : "+r"(first_row), "+l"(of_step));
  QMM_UNROLL
  for (int i = 0; i < kM; i += kThreads / kCount) {
    const uint64_t offset = loader.ScalesOffset(first_row, StepScales<kM>::RowAt(i));
    CpAsync4(&to.of_rows[first + i], reinterpret_cast<const float*>(of_step + offset));
  }
}

// One step's scales for a lane's two rows of one slab. kN is the tile's width, and kSlices its
// number of slices of weights.
template <int kN, int kSlices>
class StepFactors {
  // A group of this many columns never spans two blocks of weights. A tile may span kBlocks.
  static constexpr int kGroup = std::gcd(kN / kSlices, 128);
  static constexpr int kBlocks = kGroup == kN ? 1 : 2;
  static_assert(kN - kGroup <= 128);

 public:
  // `warp_row` is the first of the warp's 16 rows within the tile.
  template <int kM>
  QMM_DEVICE void Load(const StepScales<kM>& scales, int warp_row) {
    a_ = *reinterpret_cast<const float2*>(&scales.of_rows[warp_row % kM + LaneIndex() / 4 * 2]);
    b_ = *reinterpret_cast<const float2*>(scales.of_weights);
  }

  // Whether the product of any of kRows rows' scales, from `first_row`, with the weights' is a
  // normal number, in each of a round's steps. Each of the four lanes that share rows has one
  // step's `scales`. It is enough to try the least and the greatest, whose bits are in the same
  // order.
  template <int kRows, int kM>
  static QMM_DEVICE bool AreUsual(const StepScales<kM>& scales, int first_row) {
    constexpr int kWords = std::min(kRows / 8, 4);
    struct alignas(4 * kWords) Vector {
      uint32_t word[kWords];
    };
    const auto* vectors = reinterpret_cast<const Vector*>(scales.of_rows + first_row);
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
    for (int i = 0; i < kBlocks; ++i) {
      const float b = scales.of_weights[i];
      usual &= IsNormal(FromBits(least) * b) & IsNormal(FromBits(greatest) * b);
    }
    return __all_sync(~0u, usual);
  }

  // sum += partial * (a * b); or (partial * a) * b, where a * b has lost digits or overflowed.
  // `tile_col` is the tile's first column.
  template <bool kUsual>
  QMM_DEVICE void Add(int tile_col, const float (&partial)[kN / 2], float (&sum)[kN / 2]) const {
    float first[2 * kBlocks];
    float last[2 * kBlocks];
    QMM_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const bool apart = !kUsual && !IsNormal(A(i) * B(i));
      first[i] = apart ? A(i) : 1.0f;
      last[i] = apart ? B(i) : A(i) * B(i);
    }
    const int second_block = kSlices > 1 ? kGroup : 128 - tile_col % 128;
    const auto pick = [&](const float (&factors)[2 * kBlocks], int i) {
      const int group_col = 2 * i / kGroup * kGroup;
      const bool second = group_col > 0 && group_col >= second_block;
      return second ? factors[2 * (kBlocks - 1) + i / 2 % 2] : factors[i / 2 % 2];
    };
    QMM_UNROLL
    for (int i = 0; i < kN / 2; ++i) {
      sum[i] = fmaf(kUsual ? partial[i] : partial[i] * pick(first, i), pick(last, i), sum[i]);
    }
  }

 private:
  static QMM_DEVICE bool IsNormal(float product) {
    return ToBits(product) - ToBits(0x1p-126f) < kF32InfinityBits - ToBits(0x1p-126f);
  }

  // The two scales of product `i`, which is that of row i % 2 and block i / 2.
  QMM_DEVICE float A(int i) const { return i % 2 == 0 ? a_.x : a_.y; }
  QMM_DEVICE float B(int i) const { return i / 2 == 0 ? b_.x : b_.y; }

  float2 a_;
  float2 b_;
};

}  // namespace qmm::cuda
