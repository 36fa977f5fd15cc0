// Block maxima, scales and codes: the kernels behind Quantize and Dequantize.
#include <array>
#include <cstdint>

#include "kernels/cpu/kernels.h"
#include "kernels/formats/philox.h"
#include "kernels/formats/scale.h"

#if defined(QMM_CPU_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_CONVERT_INL_H
#undef QMM_CPU_CONVERT_INL_H
#else
#define QMM_CPU_CONVERT_INL_H
#endif

#include "kernels/cpu/dense-inl.h"
#include "kernels/cpu/minifloat-inl.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

// Reduces kBlocks blocks to one vector, in which each has kLanes / kBlocks neighbouring lanes.
// Merging in pairs takes three instructions a block, where a reduction of each would take eight.
template <int kBlocks>
HWY_INLINE Floats BlockMaxima(const float* x, int block) {
  if constexpr (kBlocks == 1) {
    Floats largest = hn::Abs(hn::Load(kF32, x));
    for (int i = kLanes; i < block; i += kLanes) {
      largest = hn::Max(largest, hn::Abs(hn::Load(kF32, x + i)));
    }
    return largest;
  } else {
    const Floats first = BlockMaxima<kBlocks / 2>(x, block);
    const Floats second = BlockMaxima<kBlocks / 2>(x + kBlocks / 2 * block, block);
    return hn::Max(hn::ConcatEven(kF32, second, first), hn::ConcatOdd(kF32, second, first));
  }
}

template <int kBlock>
void RaiseSmallBlocks(const float* x, int count, float* maxima) {
  static_assert(kPiece % (kBlock * kLanes) == 0);
  for (int b = 0; b * kBlock < count; b += kLanes) {
    const Floats largest = BlockMaxima<kLanes>(x + b * kBlock, kBlock);
    hn::Store(hn::Max(largest, hn::Load(kF32, maxima + b)), kF32, maxima + b);
  }
}

inline void RaiseMaxima(const Piece<float>& x, int count, int block, Piece<float>& maxima) {
  if (block == 16) return RaiseSmallBlocks<16>(x.data(), count, maxima.data());
  if (block == 32) return RaiseSmallBlocks<32>(x.data(), count, maxima.data());
  for (int b = 0; b * block < count; ++b) {
    const Floats largest = hn::MaxOfLanes(kF32, BlockMaxima<1>(&x[b * block], block));
    maxima[b] = Max(maxima[b], hn::GetLane(largest));
  }
}

inline void EncodeScales(const QuantizeOptions& options, float global_scale,
                         const Piece<float>& maxima, int count, Piece<uint8_t>& codes) {
  const Format format = options.format;
  const Ints carry = Splat(MxCarry(format, options.mx_scale_rule.value_or(MxScaleRule::kFloor)));
  for (int i = 0; i < count; i += kLanes) {
    const Floats amax = hn::Load(kF32, &maxima[i]);
    Ints code;
    if (IsMx(format)) {
      const Ints exponent = hn::ShiftRight<23>(hn::Add(AsInts(amax), carry));
      code = hn::Sub(exponent, Splat(MxElementExponent(format)));  // the store clamps it to 0
    } else {
      const Floats scale =
          hn::Div(hn::Div(amax, hn::Set(kF32, global_scale)), hn::Set(kF32, kE2M1Max));
      code = hn::And(EncodeNearest<E4M3>(hn::Max(scale, hn::Set(kF32, 0x1p-6f)), kE4M3Max),
                     Splat(0xFF));
    }
    hn::StoreU(hn::DemoteTo(kNarrow<uint8_t>, code), kNarrow<uint8_t>, &codes[i]);
  }
}

HWY_INLINE Floats NanWhereEqual(Floats probe, float marker, Floats otherwise) {
  return hn::IfThenElse(hn::Eq(probe, hn::Set(kF32, marker)), AsFloats(Splat(kF32NanBits)),
                        otherwise);
}

HWY_INLINE Floats LoadE4M3(const uint8_t* codes) {
  const Floats x = hn::Mul(LoadSmallE4M3(codes), hn::Set(kF32, kE4M3Gain));
  return NanWhereEqual(hn::Abs(x), E4M3::Decode(kE4M3Nan), x);
}

inline void DecodeScales(Format format, float global_scale, const Piece<uint8_t>& codes, int count,
                         Piece<float>& values) {
  for (int i = 0; i < count; i += kLanes) {
    if (IsMx(format)) {
      const Floats scale = LoadE8M0(&codes[i]);
      hn::Store(NanWhereEqual(scale, FromBits(kF32InfinityBits), scale), kF32, &values[i]);
    } else {
      hn::Store(hn::Mul(LoadE4M3(&codes[i]), hn::Set(kF32, global_scale)), kF32, &values[i]);
    }
  }
}

// The low byte of every lane of four vectors, in order.
HWY_INLINE Bytes LowBytes(const Ints (&v)[4]) {
  const auto first = hn::ConcatEven(kU16, hn::BitCast(kU16, v[1]), hn::BitCast(kU16, v[0]));
  const auto second = hn::ConcatEven(kU16, hn::BitCast(kU16, v[3]), hn::BitCast(kU16, v[2]));
  return hn::ConcatEven(kU8, hn::BitCast(kU8, second), hn::BitCast(kU8, first));
}

template <class Type, bool kStochastic>
void EncodeAs(const float* x, int count, Multipliers multipliers, const uint32_t* random,
              const uint8_t* upcoming, uint8_t* codes) {
  constexpr bool kFp4 = Type::kSignShift == E2M1::kSignShift;
  constexpr float kLargest = kFp4 ? kE2M1Max : kE4M3Max;
  for (int i = 0; i < count; i += 4 * kLanes) {
    Prefetch<8 * kLanes>(upcoming + 2 * i);
    Ints lanes[4];
    for (int v = 0; v < 4; ++v) {
      const int at = i + v * kLanes;
      const Floats multiplier = hn::Set(kF32, multipliers.values[at >> multipliers.shift]);
      const Floats scaled = hn::Div(hn::Load(kF32, x + at), multiplier);
      if constexpr (kStochastic) {
        lanes[v] = EncodeStochastic<Type>(scaled, kLargest, AsInts(hn::LoadU(kU32, random + at)));
      } else {
        lanes[v] = EncodeNearest<Type>(scaled, kLargest);
      }
    }
    if constexpr (kFp4) {
      const auto pairs = hn::BitCast(kU16, LowBytes(lanes));
      const Bytes joined = hn::BitCast(kU8, hn::Or(pairs, hn::ShiftRight<4>(pairs)));
      const hn::Half<hn::ScalableTag<uint8_t>> half;
      hn::Store(hn::LowerHalf(half, hn::ConcatEven(kU8, joined, joined)), half, codes + i / 2);
    } else {
      hn::Store(LowBytes(lanes), kU8, codes + i);
    }
  }
}

inline void Encode(Format format, const Piece<float>& x, int count, Multipliers multipliers,
                   const uint32_t* random, const void* upcoming, Piece<uint8_t>& codes) {
  const auto nearest = IsFp4(format) ? EncodeAs<E2M1, false> : EncodeAs<E4M3, false>;
  const auto stochastic = IsFp4(format) ? EncodeAs<E2M1, true> : EncodeAs<E4M3, true>;
  (random == nullptr ? nearest : stochastic)(x.data(), count, multipliers, random,
                                             static_cast<const uint8_t*>(upcoming), codes.data());
}

// Every E2M1 value is an E4M3 value too.
inline void E2M1ToE4M3(const uint8_t* packed, int count, uint8_t* codes) {
  alignas(16) static constexpr std::array<uint8_t, 16> kTable = [] {
    std::array<uint8_t, 16> table;
    for (uint8_t code = 0; code < 16; ++code) table[code] = EncodeE4M3(DecodeE2M1(code));
    return table;
  }();
  const hn::Half<hn::ScalableTag<uint8_t>> half;
  for (int i = 0; i < count; i += kVectorBytes) {
    const auto pairs = hn::PromoteTo(kU16, hn::Load(half, packed + i / 2));
    const auto nibbles = hn::And(hn::Or(pairs, hn::ShiftLeft<4>(pairs)), hn::Set(kU16, 0x0F0F));
    hn::Store(LookUp(kTable.data(), hn::BitCast(kU8, nibbles)), kU8, codes + i);
  }
}

inline void Decode(Format format, const Piece<uint8_t>& codes, int count, Multipliers multipliers,
                   Piece<float>& x) {
  Piece<uint8_t> widened;
  if (IsFp4(format)) E2M1ToE4M3(codes.data(), count, widened.data());
  const uint8_t* e4m3 = IsFp4(format) ? widened.data() : codes.data();
  for (int i = 0; i < count; i += kLanes) {
    const Floats multiplier = hn::Set(kF32, multipliers.values[i >> multipliers.shift]);
    hn::Store(hn::Mul(LoadE4M3(e4m3 + i), multiplier), kF32, &x[i]);
  }
}

// The compiler vectorizes this across counters.
HWY_FLATTEN inline void Draw(uint64_t seed, uint64_t first_counter, int count, uint32_t* words) {
  for (int i = 0; i < count; ++i) {
    const PhiloxWords drawn = Philox(seed, first_counter + i);
    for (int j = 0; j < 4; ++j) words[4 * i + j] = drawn.word[j];
  }
}

inline constexpr ConvertKernels kConvertKernels = {.measure = Measure,
                                                   .widen = Widen,
                                                   .narrow = Narrow,
                                                   .raise_maxima = RaiseMaxima,
                                                   .encode_scales = EncodeScales,
                                                   .decode_scales = DecodeScales,
                                                   .encode = Encode,
                                                   .decode = Decode,
                                                   .draw = Draw};

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
