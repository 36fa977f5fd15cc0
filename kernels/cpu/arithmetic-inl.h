// The two ways to multiply, each with decoders that turn packed weights into its operands.
//
// A decoder takes one vector of codes, which holds four wire bytes from each of kLanes columns, and
// gives kWords vectors with a column in each lane, in order of K. The compiler shares the work that
// they have in common. `Place` is the inverse: it puts a column's bytes where decoding is cheapest.
#include <array>
#include <cstdint>
#include <cstring>

#include "kernels/formats/codec.h"

#if defined(QMM_CPU_ARITHMETIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_ARITHMETIC_INL_H
#undef QMM_CPU_ARITHMETIC_INL_H
#else
#define QMM_CPU_ARITHMETIC_INL_H
#endif

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

// Bits kShift and up of each code's value as a float32, repeating to fill the table.
template <class Type, typename T, int kSize, int kShift>
alignas(64) inline constexpr std::array<T, kSize> kValueBits = [] {
  std::array<T, kSize> table;
  for (int code = 0; code < kSize; ++code) {
    table[code] = static_cast<T>(ToBits(Type::Decode(code)) >> kShift);
  }
  return table;
}();

inline void PlaceHalves(uint32_t word, uint8_t* first, int distance) {
  const uint16_t halves[] = {static_cast<uint16_t>(word), static_cast<uint16_t>(word >> 16)};
  std::memcpy(first, &halves[0], 2);
  std::memcpy(first + distance, &halves[1], 2);
}

// Arranges for Interleave's half 0 to give every column's first two bytes, and half 1 the rest.
inline void PlaceForInterleave(uint32_t word, int lane, uint8_t* vector) {
  PlaceHalves(word, vector + lane / 4 * 16 + lane % 4 * 2, 8);
}

HWY_INLINE Ints Interleave(Bytes low, Bytes high, int half) {
  return AsInts(half == 0 ? hn::InterleaveLower(kU8, low, high)
                          : hn::InterleaveUpper(kU8, low, high));
}

#if QMM_AVX512
HWY_INLINE __m512i SkipNibbles(Bytes codes, int count) {
  return count == 0 ? codes.raw : _mm512_srli_epi32(codes.raw, 4 * count);
}

// The bytes of a table of two vectors, at the indices' low seven bits. Needs AVX512_VBMI.
HWY_INLINE Bytes LookUp128(Bytes first, Bytes second, Bytes indices) {
  asm("vpermi2b %2, %1, %0" : "+v"(indices.raw) : "v"(first.raw), "v"(second.raw));
  return indices;
}
#endif

// Fused multiply-adds on float32, which every target has.
struct Float32Arithmetic {
  static constexpr int kOperandsPerWord = 1;

  static HWY_INLINE Floats MulAdd(Floats a, Floats b, Floats sum) { return hn::MulAdd(a, b, sum); }

  // Shifts each code's fields into an F16, and converts that.
  struct Fp8 {
    static constexpr int kWords = 4;
    static constexpr float kGain = kE4M3Gain;

    static void Place(uint32_t word, int lane, uint8_t* vector) {
      PlaceHalves(word, vector + 2 * lane, kVectorBytes / 2);
    }

    static HWY_INLINE Floats Word(Bytes codes, int i) {
      const Shorts pairs = hn::BitCast(kI16, codes);
      const Shorts upper = i % 2 == 0 ? hn::ShiftLeft<8>(pairs) : pairs;
      const Shorts f16 = hn::And(hn::ShiftRight<1>(upper), hn::Set(kI16, kE4M3FieldsInF16));
      return FromF16(i < 2 ? hn::LowerHalf(kNarrow<int16_t>, f16)
                           : hn::UpperHalf(kNarrow<int16_t>, f16));
    }
  };

  struct Fp4 {
    static constexpr int kWords = 8;
    static constexpr float kGain = 1.0f;

#if QMM_AVX512
    static void Place(uint32_t word, int lane, uint8_t* vector) {
      std::memcpy(vector + 4 * lane, &word, 4);
    }

    // All 16 values fit one register. Highway's lookup does not promise to ignore the upper bits.
    static HWY_INLINE Floats Word(Bytes codes, int i) {
      const Floats values = AsFloats(hn::Load(kU32, kValueBits<E2M1, uint32_t, 16, 0>.data()));
      return Floats{_mm512_permutexvar_ps(SkipNibbles(codes, i), values.raw)};
    }
#else
    // The first four codes go to the low nibbles, and the last four to the high ones.
    static void Place(uint32_t word, int lane, uint8_t* vector) {
      const auto spread = [](uint32_t four) {
        four = (four | four << 8) & 0x00FF00FF;
        return (four | four << 4) & 0x0F0F0F0F;
      };
      PlaceForInterleave(spread(word & 0xFFFF) | spread(word >> 16) << 4, lane, vector);
    }

    // Two byte shuffles give the halves of a BF16.
    static HWY_INLINE Floats Word(Bytes codes, int i) {
      const Bytes nibbles = i < 4 ? hn::And(codes, hn::Set(kU8, 0xF)) : hn::ShiftRight<4>(codes);
      const Bytes low = LookUp(kValueBits<E2M1, uint8_t, 16, 16>.data(), nibbles);
      const Bytes high = LookUp(kValueBits<E2M1, uint8_t, 16, 24>.data(), nibbles);
      const Ints pairs = Interleave(low, high, i / 2 % 2);
      return AsFloats(i % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, Splat(0xFFFF0000)));
    }
#endif
  };
};

#if QMM_AVX512
// Dot products of BF16 pairs into float32, twice as fast as Float32Arithmetic on AMD's cores. Every
// operand is exact in BF16, and InSafeRange keeps off the subnormals that the instruction flushes.
// It needs AVX512_BF16 and AVX512_VBMI, for which Highway 1.0.3 has no target, hence the assembly.
struct BF16Arithmetic {
  static constexpr int kOperandsPerWord = 2;

  static HWY_INLINE Floats MulAdd(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }

  struct Fp8 {
    static constexpr int kWords = 2;
    static constexpr float kGain = 1.0f;

    static void Place(uint32_t word, int lane, uint8_t* vector) {
      PlaceForInterleave(word, lane, vector);
    }

    // One byte of each magnitude's value, from a table of all 128.
    template <int kShift>
    static HWY_INLINE Bytes ValueByte(Bytes codes) {
      const uint8_t* table = kValueBits<E4M3, uint8_t, 128, kShift>.data();
      return LookUp128(hn::Load(kU8, table), hn::Load(kU8, table + 64), codes);
    }

    static HWY_INLINE Floats Word(Bytes codes, int i) {
      const Bytes high = hn::OrAnd(ValueByte<24>(codes), codes, hn::Set(kU8, 0x80));
      return AsFloats(Interleave(ValueByte<16>(codes), high, i));
    }
  };

  struct Fp4 {
    static constexpr int kWords = 4;
    static constexpr float kGain = 1.0f;

    // Even nibbles go to the lower half of the lane, and odd ones to the upper.
    static void Place(uint32_t word, int lane, uint8_t* vector) {
      word = (word & 0xF00FF00F) | (word & 0x00F000F0) << 4 | (word >> 4 & 0x00F000F0);
      word = (word & 0xFF0000FF) | (word & 0x0000FF00) << 8 | (word >> 8 & 0x0000FF00);
      std::memcpy(vector + 4 * lane, &word, 4);
    }

    static HWY_INLINE Floats Word(Bytes codes, int i) {
      const auto values = hn::Load(kU16, kValueBits<E2M1, uint16_t, 32, 16>.data());
      return AsFloats(Ints{_mm512_permutexvar_epi16(SkipNibbles(codes, i), values.raw)});
    }
  };
};
#endif

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
