// What both GEMM kernels do around their sums: walking the tiles, and finishing the output.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90.cuh"
#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

struct TileIndex {
  int m;
  int n;
};

// Orders tiles down the columns of one band of rows after another. A band's activations stay in L2
// while the weights stream past them once.
struct TileOrder {
  TileOrder(const gpu::GemmShape& shape, int tile_m, int tile_n)
      : down(static_cast<uint32_t>(CeilDiv(shape.m, tile_m))),
        across(static_cast<uint32_t>(CeilDiv(shape.n, tile_n))),
        band(2048 / tile_m) {}

  constexpr uint32_t count() const { return down * across; }

  QMM_DEVICE TileIndex operator[](uint32_t index) const {
    const uint32_t top = index / across / band * band;
    const uint32_t height = min(band, down - top);
    const uint32_t within = index - top * across;
    return {static_cast<int>(top + within % height), static_cast<int>(within / height)};
  }

  uint32_t down;
  uint32_t across;
  uint32_t band;
};

// Adding it changes nothing, not even the sign of a zero.
inline constexpr float kNoBias = -0.0f;

// Starts copying values[index] to shared memory, to be awaited with AwaitFloats.
QMM_DEVICE void FetchOr(float absent, const float* values, int index, float& to) {
  if (values == nullptr) {
    to = absent;
  } else {
    CopyFloat(&to, values + index);
  }
}

// Rows past M take the last row's.
QMM_DEVICE float RowScale(const gpu::GemmCall& call, int row) {
  if (call.a.row_scales == nullptr) return 1.0f;
  return call.a.row_scales[min(row, static_cast<int>(call.shape.m) - 1) * call.a.row_scale_stride];
}

QMM_DEVICE float Finish(float sum, float row_scale, float column_scale, float bias) {
  return __fadd_rn(__fmul_rn(__fmul_rn(sum, row_scale), column_scale), bias);
}

// Two neighbouring outputs of a 16-bit type.
QMM_DEVICE uint32_t PackPair(DType dtype, float low, float high) {
  return dtype == DType::kF16 ? gpu::device::PackF16(low, high) : gpu::device::PackBF16(low, high);
}

// Stores the outputs at `col`, which is even, and the next column, as far as they exist.
QMM_DEVICE void StorePair(const gpu::GemmCall& call, int row, int col, float low, float high) {
  const int n = static_cast<int>(call.shape.n);
  if (row >= call.shape.m || col >= n) return;
  const int64_t index = int64_t{row} * n + col;
  if (call.output_dtype == DType::kF32) {
    float* to = static_cast<float*>(call.output) + index;
    if (n % 2 == 0) {
      *reinterpret_cast<float2*>(to) = {low, high};
    } else {
      to[0] = low;
      if (col + 1 < n) to[1] = high;
    }
    return;
  }
  uint16_t* to = static_cast<uint16_t*>(call.output) + index;
  const uint32_t pair = PackPair(call.output_dtype, low, high);
  if (n % 2 == 0) {
    *reinterpret_cast<uint32_t*>(to) = pair;
  } else {
    to[0] = static_cast<uint16_t>(pair);
    if (col + 1 < n) to[1] = static_cast<uint16_t>(pair >> 16);
  }
}

// Likewise four outputs, from a multiple of four, in a row that exists.
QMM_DEVICE void StoreQuad(const gpu::GemmCall& call, int row, int col, const float (&y)[4]) {
  const int n = static_cast<int>(call.shape.n);
  const int64_t index = (int64_t{row} * n + col) >> 2;
  if (n % 4 != 0 || col >= n) {
    StorePair(call, row, col, y[0], y[1]);
    StorePair(call, row, col + 2, y[2], y[3]);
  } else if (call.output_dtype == DType::kF32) {
    static_cast<float4*>(call.output)[index] = {y[0], y[1], y[2], y[3]};
  } else {
    static_cast<uint2*>(call.output)[index] = {PackPair(call.output_dtype, y[0], y[1]),
                                               PackPair(call.output_dtype, y[2], y[3])};
  }
}

}  // namespace qmm::cuda
