// The vector types of one Highway target, and conversions that all kernels share.
// Like every -inl.h file here, it is compiled once per target, hence the toggling guard.
#include <cstdint>

#include "kernels/cpu/kernels.h"
#include "kernels/formats/codec.h"

#if defined(QMM_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_SIMD_INL_H
#undef QMM_CPU_SIMD_INL_H
#else
#define QMM_CPU_SIMD_INL_H
#endif

#include "hwy/highway.h"

#undef QMM_AVX512
#define QMM_AVX512 (HWY_TARGET == HWY_AVX3)

HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
inline constexpr hn::ScalableTag<int16_t> kI16;
inline constexpr hn::ScalableTag<uint16_t> kU16;
inline constexpr hn::ScalableTag<uint8_t> kU8;

// As many lanes as kF32, of a narrower type.
template <typename T>
inline constexpr hn::Rebind<T, hn::ScalableTag<float>> kNarrow;

using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Shorts = hn::Vec<hn::ScalableTag<int16_t>>;
using Bytes = hn::Vec<hn::ScalableTag<uint8_t>>;

inline constexpr int kLanes = hn::MaxLanes(kF32);
inline constexpr int kVectorBytes = 4 * kLanes;

// Loads and stores at any alignment.
template <class D>
HWY_INLINE hn::Vec<D> LoadBytes(D d, const uint8_t* from) {
  return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, D>(), from));
}
template <class D>
HWY_INLINE void StoreBytes(hn::Vec<D> v, D /*d*/, uint8_t* to) {
  const hn::Repartition<uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, to);
}

// The address need not be valid.
template <int kBytes>
HWY_INLINE void Prefetch(const void* from) {
  for (int i = 0; i < kBytes; i += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(from) + i);
}

template <class V>
HWY_INLINE Floats AsFloats(V v) {
  return hn::BitCast(kF32, v);
}
template <class V>
HWY_INLINE Ints AsInts(V v) {
  return hn::BitCast(kI32, v);
}
HWY_INLINE Ints Splat(uint32_t bits) { return hn::Set(kI32, static_cast<int32_t>(bits)); }

template <int kBits>
HWY_INLINE Ints ShiftInZeros(Ints v) {
  return AsInts(hn::ShiftRight<kBits>(hn::BitCast(kU32, v)));
}

// The bytes of a 16-entry table at indices below 16.
HWY_INLINE Bytes LookUp(const uint8_t* table, Bytes indices) {
  return hn::TableLookupBytes(hn::LoadDup128(kU8, table), indices);
}

template <class V>
HWY_INLINE Floats FromF16(V bits) {
  return hn::PromoteTo(kF32, hn::BitCast(kNarrow<hwy::float16_t>, bits));
}

// An E4M3 code, moved to where F16 keeps its fields, is this many times too small as an F16. That
// holds for subnormals too, and the hardware converts those at full speed.
inline constexpr float kE4M3Gain = Pow2(E5M10::kBias - E4M3::kBias);
inline constexpr int16_t kE4M3FieldsInF16 = static_cast<int16_t>(0xBF80);

// The values of E4M3 codes over kE4M3Gain. The NaN codes read as if they were 480.
HWY_INLINE Floats LoadSmallE4M3(const uint8_t* codes) {
  const auto d = kNarrow<int16_t>;
  const auto extended = hn::PromoteTo(d, LoadBytes(kNarrow<int8_t>, codes));
  return FromF16(hn::And(hn::ShiftLeft<7>(extended), hn::Set(d, kE4M3FieldsInF16)));
}

// The NaN code reads as infinity.
HWY_INLINE Floats LoadE8M0(const uint8_t* codes) {
  const Ints exponents = hn::PromoteTo(kI32, hn::LoadU(kNarrow<uint8_t>, codes));
  return AsFloats(hn::Max(hn::ShiftLeft<23>(exponents), Splat(ToBits(DecodeE8M0(0)))));
}

// As EncodeBF16, in the upper half of each lane.
HWY_INLINE Floats RoundToBF16(Floats x) {
  const Ints odd = hn::And(hn::ShiftRight<16>(AsInts(x)), Splat(1));
  const Ints rounded = hn::And(hn::Add(hn::Add(AsInts(x), Splat(0x7FFF)), odd), Splat(0xFFFF0000));
  return hn::IfThenElse(hn::IsNaN(x), AsFloats(Splat(kF32NanBits)), AsFloats(rounded));
}

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
