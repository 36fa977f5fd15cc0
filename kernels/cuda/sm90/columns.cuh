// The column scales and bias of an FP8 tile. A warpgroup copies them to shared memory while it
// multiplies, and then applies them to its sums.
#pragma once

#include <array>

#include "kernels/cuda/output.cuh"
#include "kernels/cuda/sm90/scheduler.cuh"

namespace qmm::cuda {

// kScaled is false for block-scaled operands, which have no row or column scales. The tensor cores
// are idle during the epilogue, so it skips what a tile does not have.
template <int kN, bool kScaled>
class TileColumns {
 public:
  struct alignas(16) Values {
    float bias[kN];
    std::array<float, kScaled ? kN : 0> scales;
  };
  // Tiles alternate between two, so a warp may start the next copy while others still read.
  using Buffers = Values[2];

  QMM_DEVICE TileColumns(Buffers& buffers, int warpgroup)
      : buffers_(buffers), warpgroup_(warpgroup) {}

  // Starts the copy. The whole warpgroup calls this and then Apply, for each of its tiles.
  template <int kSlices>
  QMM_DEVICE void Fetch(const Tile<kSlices>& tile, int n) {
    biased_ =
        tile.slices[0].matrix->bias != nullptr || tile.slices[kSlices - 1].matrix->bias != nullptr;
    if (!kScaled && !biased_) return;
    turn_ ^= 1;
    Values& values = buffers_[turn_];
    const auto fetch = [](float& to, const float* from, int index, float absent) {
      if (from == nullptr) {
        to = absent;
      } else {
        CpAsync4(&to, from + index);
      }
    };
    constexpr int kWidth = kN / kSlices;
    for (int i = threadIdx.x % kWarpgroupThreads; i < kN; i += kWarpgroupThreads) {
      const WeightsSlice slice = i < kWidth ? tile.slices[0] : tile.slices[kSlices - 1];
      const gpu::PackedWeights& matrix = *slice.matrix;
      const int col = min(slice.row + i % kWidth, n - 1);
      if constexpr (kScaled) {
        fetch(values.scales[i], matrix.column_scales, col * matrix.column_scale_stride, 1.0f);
      }
      if (biased_) fetch(values.bias[i], matrix.bias, col, kNoBias);
    }
  }

  // Does what ScaleAndBias does to a wgmma fragment. `row_scales` are of the lane's two rows.
  QMM_DEVICE void Apply(const float (&row_scales)[2], float (&y)[kN / 2]) const {
    if (!kScaled && !biased_) return;
    CpAsyncWaitAll();
    NamedBarrierSync(1 + warpgroup_, kWarpgroupThreads);
    const Values& values = buffers_[turn_];
    if constexpr (kScaled) {
      QMM_UNROLL
      for (int i = 0; i < kN / 2; ++i) {
        y[i] = __fmul_rn(__fmul_rn(y[i], row_scales[i / 2 % 2]), At(values.scales.data(), i));
      }
    }
    if (!biased_) return;
    QMM_UNROLL
    for (int i = 0; i < kN / 2; ++i) y[i] = __fadd_rn(y[i], At(values.bias, i));
  }

 private:
  // The value for the column of a lane's sum number `i`.
  static QMM_DEVICE float At(const float* columns, int i) {
    const float2 pair = reinterpret_cast<const float2*>(columns)[i / 4 * 4 + LaneIndex() % 4];
    return i % 2 == 0 ? pair.x : pair.y;
  }

  Buffers& buffers_;
  int warpgroup_;
  int turn_ = 0;
  bool biased_ = false;
};

}  // namespace qmm::cuda
