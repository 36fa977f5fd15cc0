// From a block's largest magnitude to its scale, and where that scale is stored.
#pragma once

#include <cstdint>

#include "kernels/formats/scale.h"
#include "kernels/gpu/encode.cuh"
#include "kernels/gpu/row_kernels.h"

namespace qmm::gpu {

struct BlockScale {
  float value;  // without NVFP4's global scale
  uint8_t code;
};

template <Format kFormat>
QMM_DEVICE BlockScale FiniteScaleOf(const QuantizeJob& job, float amax, float tensor_scale) {
  if (kFormat == Format::kFp8Tensor) return {tensor_scale, 0};
  if (HasFloatScales(kFormat)) return {Fp8Scale(amax, job.scale_option), 0};
  if (IsMx(kFormat)) {
    const uint8_t code = MxBlockScale(kFormat, amax, job.rule);
    return {DecodeE8M0(code), code};
  }
  // NvFp4BlockScale on the hardware's conversion. Its result is always a normal number.
  const float ratio = Min(amax / tensor_scale, kE4M3Max * kE2M1Max);
  const float wanted[4] = {
      Max(QuickQuotient(ratio, kE2M1Max, 1 / kE2M1Max, FusedMultiplyAdd()), 0x1p-6f)};
  const uint32_t code = device::PackE4M3(wanted);
  return {FromBits((code + E4M3::kRebias) << E4M3::kDropped), static_cast<uint8_t>(code)};
}

// For the one-byte scales, `amax` is not finite if the block holds anything non-finite.
template <Format kFormat>
QMM_DEVICE BlockScale ScaleOf(const QuantizeJob& job, float amax, float tensor_scale) {
  if (!HasFloatScales(kFormat) && !IsFinite(amax))
    return {FromBits(kF32NanBits), NanScale(kFormat)};
  return FiniteScaleOf<kFormat>(job, amax, tensor_scale);
}

// Whether EncodeQuickly serves every block whose amax is at most `peak`, under any scale that such
// a block can get.
template <Format kFormat>
QMM_DEVICE bool EncodesQuickly(float peak, float tensor_scale) {
  if (IsMx(kFormat)) return IsFinite(peak);
  if (IsNvFp4(kFormat)) {
    return QuickQuotientServes(peak, 0x1p-6f * tensor_scale) &&
           QuickQuotientServes(peak, kE4M3Max * tensor_scale);
  }
  // A block's own scale is no greater than its amax, unless it is the least.
  return QuickQuotientServes(peak,
                             HasTensorScale(kFormat) ? tensor_scale : Fp8Scale(0.0f, kNoAmaxLimit));
}

// The thread that holds a block's first run writes its scale.
template <Format kFormat>
QMM_DEVICE void StoreScale(const QuantizeJob& job, Form form, Position at, int cols,
                           BlockScale scale, float tensor_scale) {
  auto* floats = static_cast<float*>(job.scales);
  if (HasRowScale(kFormat) && IsStaged(form)) {
    if (at.col != 0) return;
    device::Store(floats + at.row, HasTensorScale(kFormat) ? tensor_scale : scale.value);
  } else if (!HoldsCodes(form) && !(kFormat == Format::kFp8_1x128 && IsStaged(form))) {
    return;
  } else if constexpr (BlockCols(kFormat) == kWholeAxis) {
    if (at.col == 0 && (kFormat == Format::kFp8Row || at.row == 0)) {
      device::Store(floats + at.row, scale.value);
    }
  } else {
    constexpr uint32_t kRows = BlockRows(kFormat);
    constexpr uint32_t kCols = BlockCols(kFormat);
    if (at.row % kRows != 0 ||
        static_cast<uint32_t>(at.col) / kRunLength % (kCols / kRunLength) != 0)
      return;
    const uint64_t index = uint64_t{at.row / kRows} * ((cols + kCols - 1) / kCols) + at.col / kCols;
    if (HasFloatScales(kFormat)) {
      device::Store(floats + index, scale.value);
    } else {
      device::Store(static_cast<uint8_t*>(job.scales) + index, scale.code);
    }
  }
}

// What widening multiplies a code by. A float32 scale is left for the GEMM to apply.
template <Format kFormat>
QMM_DEVICE float WideningFactor(float scale) {
  return HasFloatScales(kFormat) ? 1.0f : scale;
}

}  // namespace qmm::gpu
