// From a GEMM's sums to its output, as GemmCall specifies, for every architecture.
#pragma once

#include <cstdint>

#include "kernels/cuda/device.cuh"
#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

// Adding it changes nothing, not even the sign of a zero.
inline constexpr float kNoBias = -0.0f;

QMM_DEVICE float RowScale(const gpu::Activations& a, int row) {
  return a.row_scales != nullptr ? a.row_scales[row * a.row_scale_stride] : 1.0f;
}

QMM_DEVICE float ScaleAndBias(float sum, float row_scale, float column_scale, float bias) {
  return __fadd_rn(__fmul_rn(__fmul_rn(sum, row_scale), column_scale), bias);
}

// Two neighbouring outputs of a 16-bit type.
QMM_DEVICE uint32_t PackPair(DType dtype, float low, float high) {
  return dtype == DType::kF16 ? gpu::device::PackF16(low, high) : gpu::device::PackBF16(low, high);
}

// Stores four columns from `col`, a multiple of four, as far as a row of `n` has them.
QMM_DEVICE void StoreQuad(const gpu::RowOutput& output, int n, int col, float4 y) {
  if (col >= n) return;
  if (n % 4 != 0) [[unlikely]] {
    QMM_NO_UNROLL
    for (const int end = min(col + 4, n); col < end; ++col, y = {y.y, y.z, y.w}) {
      if (output.bias != nullptr) y.x += output.bias[col];
      if (output.dtype == DType::kF32) {
        static_cast<float*>(output.data)[col] = y.x;
      } else {
        static_cast<uint16_t*>(output.data)[col] = PackPair(output.dtype, y.x, 0);
      }
    }
    return;
  }
  if (output.bias != nullptr) {
    const float4 bias = *reinterpret_cast<const float4*>(output.bias + col);
    y = {y.x + bias.x, y.y + bias.y, y.z + bias.z, y.w + bias.w};
  }
  if (output.dtype == DType::kF32) {
    static_cast<float4*>(output.data)[col >> 2] = y;
  } else {
    static_cast<uint2*>(output.data)[col >> 2] = {PackPair(output.dtype, y.x, y.y),
                                                  PackPair(output.dtype, y.z, y.w)};
  }
}

}  // namespace qmm::cuda
