// Moves F32, F16 and BF16 elements between the caller's memory and float32 pieces.
#include <cstdint>
#include <cstring>

#include "kernels/cpu/kernels.h"

#if defined(QMM_CPU_DENSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_DENSE_INL_H
#undef QMM_CPU_DENSE_INL_H
#else
#define QMM_CPU_DENSE_INL_H
#endif

#include "kernels/cpu/minifloat-inl.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

template <DType kType>
HWY_INLINE Floats LoadElements(const uint8_t* from) {
  if constexpr (kType == DType::kF32) return LoadBytes(kF32, from);
  const auto bits = LoadBytes(kNarrow<uint16_t>, from);
  const Ints wide = hn::PromoteTo(kI32, bits);
  if constexpr (kType == DType::kBF16) return AsFloats(hn::ShiftLeft<16>(wide));
  if constexpr (HWY_TARGET == HWY_AVX2 || QMM_AVX512) return FromF16(bits);
  // Where Highway emulates the conversion, it takes the largest exponent for a finite one.
  const auto special = hn::Eq(hn::And(wide, Splat(0x7C00)), Splat(0x7C00));
  return hn::Or(FromF16(bits), AsFloats(hn::IfThenElseZero(special, Splat(kF32InfinityBits))));
}

template <DType kType>
HWY_INLINE void StoreElements(Floats x, uint8_t* to) {
  if constexpr (kType == DType::kF32) return StoreBytes(x, kF32, to);
  const Ints bits =
      kType == DType::kBF16
          ? ShiftInZeros<16>(AsInts(RoundToBF16(x)))
          : hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(x)), Splat(EncodeF16(FromBits(~0u))),
                           hn::And(EncodeNearest<E5M10>(x, 65536.0f), Splat(0xFFFF)));
  StoreBytes(hn::DemoteTo(kNarrow<uint16_t>, bits), kNarrow<uint16_t>, to);
}

HWY_INLINE Ints RaiseMagnitudes(Ints largest, Floats x) {
  return hn::Max(largest, AsInts(hn::Abs(x)));
}

template <DType kType>
uint32_t WidenAs(const uint8_t* from, int count, float* to) {
  constexpr int kSize = SizeOf(kType);
  Ints largest = hn::Zero(kI32);
  int i = 0;
  const int whole = count - count % kLanes;
  HWY_UNROLL(4)
  for (; i < whole; i += kLanes) {
    const Floats x = LoadElements<kType>(from + i * kSize);
    largest = RaiseMagnitudes(largest, x);
    hn::Store(x, kF32, to + i);
  }
  if (i < count) {
    uint8_t tail[kVectorBytes] = {};
    std::memcpy(tail, from + i * kSize, (count - i) * kSize);
    const Floats x = LoadElements<kType>(tail);
    largest = RaiseMagnitudes(largest, x);
    hn::Store(x, kF32, to + i);
    i += kLanes;
  }
  for (; i % kChunk != 0; i += kLanes) hn::Store(hn::Zero(kF32), kF32, to + i);
  return hn::GetLane(hn::MaxOfLanes(kI32, largest));
}

inline uint32_t Widen(DType dtype, const void* from, int count, Piece<float>& to) {
  const auto* bytes = static_cast<const uint8_t*>(from);
  if (dtype == DType::kBF16) return WidenAs<DType::kBF16>(bytes, count, to.data());
  if (dtype == DType::kF16) return WidenAs<DType::kF16>(bytes, count, to.data());
  return WidenAs<DType::kF32>(bytes, count, to.data());
}

// The largest of `size` bytes of T, without their sign bits. Floats order as such integers do.
template <typename T>
HWY_INLINE hn::Vec<hn::ScalableTag<T>> LargestMagnitudes(const uint8_t* from, int size) {
  constexpr int kReadAhead = 2048;
  const hn::ScalableTag<T> d;
  const auto unsign = hn::Set(d, hwy::LimitsMax<T>());
  auto largest = hn::Zero(d);
  int i = 0;
  for (; i + kVectorBytes <= size; i += kVectorBytes) {
    __builtin_prefetch(from + i + kReadAhead);
    largest = hn::Max(largest, hn::And(LoadBytes(d, from + i), unsign));
  }
  if (i == size) return largest;
  uint8_t tail[kVectorBytes] = {};
  std::memcpy(tail, from + i, size - i);
  return hn::Max(largest, hn::And(LoadBytes(d, tail), unsign));
}

inline uint32_t Measure(DType dtype, const void* from, int count) {
  const auto* bytes = static_cast<const uint8_t*>(from);
  if (dtype == DType::kF32) {
    return hn::GetLane(hn::MaxOfLanes(kI32, LargestMagnitudes<int32_t>(bytes, 4 * count)));
  }
  const Ints pairs = AsInts(LargestMagnitudes<int16_t>(bytes, 2 * count));
  const Ints singles = hn::Max(hn::ShiftRight<16>(pairs), hn::And(pairs, Splat(0xFFFF)));
  const uint16_t largest = hn::GetLane(hn::MaxOfLanes(kI32, singles));
  return ToBits(dtype == DType::kF16 ? DecodeF16(largest) : DecodeBF16(largest));
}

// Comparisons, unlike Min and Max, leave NaN alone on every target.
HWY_INLINE Floats LimitMagnitudes(Floats x, Floats limit) {
  return hn::IfThenElse(hn::Gt(hn::Abs(x), limit), hn::CopySignToAbs(limit, x), x);
}

template <DType kType>
void NarrowAs(const float* from, int count, bool saturate, uint8_t* to) {
  constexpr int kSize = SizeOf(kType);
  const Floats limit = hn::Set(kF32, saturate ? LargestFinite(kType) : FromBits(kF32InfinityBits));
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    StoreElements<kType>(LimitMagnitudes(hn::Load(kF32, from + i), limit), to + i * kSize);
  }
  if (i == count) return;
  uint8_t tail[kVectorBytes];
  StoreElements<kType>(LimitMagnitudes(hn::Load(kF32, from + i), limit), tail);
  std::memcpy(to + i * kSize, tail, (count - i) * kSize);
}

inline void Narrow(const float* from, int count, DType dtype, bool saturate, void* to) {
  auto* bytes = static_cast<uint8_t*>(to);
  if (dtype == DType::kBF16) return NarrowAs<DType::kBF16>(from, count, saturate, bytes);
  if (dtype == DType::kF16) return NarrowAs<DType::kF16>(from, count, saturate, bytes);
  NarrowAs<DType::kF32>(from, count, saturate, bytes);
}

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
