// The AMX target's kernels for a lone row, which reads its weights faster without tiles.
//
// The row must have the bits that tiles would give it. Intel's manual defines those: in each step,
// the even and the odd values of K have a chain of fused multiply-adds each, the two chains are
// added, and that is added to the sum.
#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/cpu/kernels.h"

#if defined(QMM_CPU_AMX_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_AMX_ROW_INL_H
#undef QMM_CPU_AMX_ROW_INL_H
#else
#define QMM_CPU_AMX_ROW_INL_H
#endif

#include "kernels/cpu/amx_span-inl.h"

#if QMM_AVX512
HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

// Twice an E2M1 value is an integer of at most this magnitude.
inline constexpr int kLargestDoubledFp4 = 12;

// Where each value of a step, even ones first, has each of its digits once they are in the order of
// packed codes: for every eight values, those in low nibbles and then those in high nibbles.
alignas(64) inline constexpr std::array<uint8_t, 128> kDigitOrder = [] {
  std::array<uint8_t, 128> order = {};
  for (int i = 0; i < 3 * kDepthStep; ++i) {
    const int nibble = i % 4 * 2 + i / 4 % 2;
    const int lane = i % kDepthStep / 8 * 4 + nibble % 4;
    order[i] = nibble / 4 * kVectorBytes + 4 * lane + i / kDepthStep;
  }
  return order;
}();

// A chain never rounds if its values are multiples of a power of two, and the greatest sum that any
// codes could give is under 2^24 of those. Most steps of real activations are so.
HWY_INLINE void FindDigits(AmxRow::Step& step) {
  const Floats values[] = {hn::Load(kF32, step.values[0]), hn::Load(kF32, step.values[1])};
  const Floats reach = hn::Mul(
      hn::Max(hn::SumOfLanes(kF32, hn::Abs(values[0])), hn::SumOfLanes(kF32, hn::Abs(values[1]))),
      hn::Set(kF32, kLargestDoubledFp4));
  const Floats power = hn::And(reach, AsFloats(Splat(kF32InfinityBits)));
  const Floats unit = hn::Mul(hn::Max(power, hn::Set(kF32, 0x1p-102f)), hn::Set(kF32, 0x1p-23f));
  const Floats per_unit = AsFloats(hn::Sub(Splat(2 * ToBits(1.0f)), AsInts(unit)));

  bool exact = true;
  Ints total = Splat(0);
  Ints digits[2];
  for (int chain = 0; chain < 2; ++chain) {
    const Ints units = hn::ConvertTo(kI32, hn::Mul(values[chain], per_unit));
    exact &= hn::AllTrue(kF32, hn::Eq(hn::Mul(hn::ConvertTo(kF32, units), unit), values[chain]));
    total = hn::Add(total, units);
    digits[chain] = hn::Xor(hn::Add(units, Splat(0x8080)), Splat(0x8080));  // each -128 to 127
  }
  alignas(64) uint8_t ordered[kDigitOrder.size()];
  for (size_t i = 0; i < kDigitOrder.size(); i += kVectorBytes) {
    const Bytes order = hn::Load(kU8, &kDigitOrder[i]);
    hn::Store(LookUp128(hn::BitCast(kU8, digits[0]), hn::BitCast(kU8, digits[1]), order), kU8,
              &ordered[i]);
  }
  std::memcpy(step.digits, ordered, sizeof step.digits);
  step.offset = hn::GetLane(hn::SumOfLanes(kI32, hn::Mul(total, Splat(-kLargestDoubledFp4))));
  step.unit = exact ? hn::GetLane(unit) / 2 : 0.0f;
}

template <Encoding kEncoding>
HWY_INLINE void PrepareRow(const AmxSpan& span) {
  AmxRow& row = span.row;
  // Magnitudes are compared as integers, among which NaN is the greatest.
  Ints least = Splat(kF32InfinityBits);
  Ints greatest = Splat(0);
  for (int step = 0; step < span.depth / kDepthStep; ++step) {
    const Floats pairs = hn::Load(kF32, OperandsAt(span, step, 0));
    for (int chain = 0; chain < 2; ++chain) {
      const Floats values = chain == 0 ? EvenValues(pairs) : OddValues(pairs);
      hn::Store(values, kF32, row.steps[step].values[chain]);
      const Ints magnitudes = AsInts(hn::Abs(values));
      least = hn::IfThenElse(hn::Eq(magnitudes, Splat(0)), least, hn::Min(least, magnitudes));
      greatest = hn::Max(greatest, magnitudes);
    }
    if (kEncoding == Encoding::kMxFp4) FindDigits(row.steps[step]);
  }
  row.prepared = true;
  row.least = hn::GetLane(AsFloats(hn::MinOfLanes(kI32, least)));
  row.greatest = hn::GetLane(AsFloats(hn::MaxOfLanes(kI32, greatest)));
}

// Whether every value is zero or so near to one that no sum of a span's products with MXFP4 weights
// can overflow or be subnormal, either with the weights' scales or without them.
HWY_INLINE bool IsModerate(const AmxRow& row, int scale_exponents) {
  // Every sum is a multiple of an operand's last place, 2^-7, times the smallest code, 2^-1. None
  // exceeds 2^10 products with the largest code, which is below 2^3.
  return row.least >= Pow2(-126 + 8 + scale_exponents) &&
         row.greatest <= Pow2(127 - 13 - scale_exponents);
}

// One step of a span of MXFP4 weights. A step is one block, and four loads for each vector.
struct MxFp4Step {
  using Packed = Source<Encoding::kMxFp4>;
  static constexpr int kLoads = kTileRows / Packed::kWords;
  static_assert(Packed::kBlock == kDepthStep && kLoads == kStripVectors);

  HWY_INLINE Packed chunk() const {
    return {chunks + index / kChunkSteps * Packed::kLayout.bytes()};
  }
  HWY_INLINE Floats Scale(int v) const { return chunk().Scale(index % kChunkSteps, v); }
  // A lane has the codes of four even values of K, and then those of the odd ones.
  HWY_INLINE const uint8_t* Codes(int load, int v) const {
    return chunk().CodesAt(index % kChunkSteps * kLoads + load, v);
  }

  const uint8_t* chunks;
  size_t index;
};

// The value of each lane's code number `nibble`. A load from a later byte saves a shift. It stays
// within the strip, whose scales follow its codes.
HWY_INLINE Floats Fp4Values(const uint8_t* codes, int nibble) {
  constexpr int kNibblesPerLoad = 4;
  const int shift = nibble % kNibblesPerLoad;
  Bytes loaded = hn::LoadU(kU8, codes + (nibble - shift) / 2);
  asm("" : "+v"(loaded.raw));  // GCC would repeat the load, which spans two lines, for each shift
  return Float32Arithmetic::Fp4::Word(loaded, shift);
}

// A step's sums before their scales.
HWY_INLINE void SumInFloats(const MxFp4Step weights, const AmxRow::Step& row,
                            Floats (&sums)[kStripVectors]) {
  Floats even[kStripVectors];
  Floats odd[kStripVectors];
  for (int v = 0; v < kStripVectors; ++v) even[v] = odd[v] = hn::Zero(kF32);
  HWY_UNROLL(4)
  for (int load = 0; load < MxFp4Step::kLoads; ++load) {
    ReadAhead<Encoding::kMxFp4>(weights.chunks, weights.index, load);
    HWY_UNROLL(4)
    for (int v = 0; v < kStripVectors; ++v) {
      const uint8_t* codes = weights.Codes(load, v);
      HWY_UNROLL(4)
      for (int i = 0; i < 4; ++i) {
        const int k = load * 4 + i;
        even[v] = hn::MulAdd(hn::Set(kF32, row.values[0][k]), Fp4Values(codes, i), even[v]);
        odd[v] = hn::MulAdd(hn::Set(kF32, row.values[1][k]), Fp4Values(codes, 4 + i), odd[v]);
      }
      // Or GCC would decode the whole step first, and spill it.
      asm volatile("" : "+v"(even[v].raw), "+v"(odd[v].raw));
    }
  }
  for (int v = 0; v < kStripVectors; ++v) sums[v] = hn::Add(even[v], odd[v]);
}

alignas(64) inline constexpr std::array<uint8_t, 64> kUnsignedFp4 = [] {
  std::array<uint8_t, 64> table;
  for (int code = 0; code < 64; ++code) table[code] = 2 * E2M1::Decode(code) + kLargestDoubledFp4;
  return table;
}();

// The same in half the instructions, for a step that has digits. Only the addition of its two
// chains can round, and converting their exact total rounds alike. Every processor that has AMX or
// its model's AVX512_BF16 has these instructions, but Highway 1.0.3 has no target for them.
HWY_INLINE void SumInIntegers(const MxFp4Step weights, const AmxRow::Step& row,
                              Floats (&sums)[kStripVectors]) {
  const Bytes table = hn::Load(kU8, kUnsignedFp4.data());
  Ints places[kStripVectors][3];
  for (auto& place : places) place[0] = Splat(row.offset), place[1] = place[2] = Splat(0);
  HWY_UNROLL(4)
  for (int load = 0; load < MxFp4Step::kLoads; ++load) {
    ReadAhead<Encoding::kMxFp4>(weights.chunks, weights.index, load);
    HWY_UNROLL(4)
    for (int v = 0; v < kStripVectors; ++v) {
      const Bytes codes = hn::Load(kU8, weights.Codes(load, v));
      HWY_UNROLL(2)
      for (int nibble = 0; nibble < 2; ++nibble) {
        Bytes values;
        asm("vpermb %2, %1, %0"
            : "=v"(values.raw)
            : "v"(SkipNibbles(codes, nibble)), "v"(table.raw));
        HWY_UNROLL(3)
        for (int place = 0; place < 3; ++place) {
          uint32_t digits;
          std::memcpy(&digits, &row.digits[place][8 * load + 4 * nibble], sizeof digits);
          asm volatile("vpdpbusd %2, %1, %0"
                       : "+v"(places[v][place].raw)
                       : "v"(values.raw), "v"(Splat(digits).raw));
        }
      }
    }
  }
  for (int v = 0; v < kStripVectors; ++v) {
    const auto& [low, middle, high] = places[v];
    const Ints total = hn::Add(low, hn::ShiftLeft<8>(hn::Add(middle, hn::ShiftLeft<8>(high))));
    sums[v] = hn::Mul(hn::ConvertTo(kF32, total), hn::Set(kF32, row.unit));
  }
}

// For a row that IsModerate. A power of two then changes no rounding, so a scale can multiply a
// step's sum in place of its weights, and a code is decoded by a single lookup.
HWY_INLINE void MultiplyModerateRow(const AmxSpan& span) {
  Floats totals[kStripVectors];
  for (Floats& total : totals) total = hn::Zero(kF32);
  for (size_t step = 0, steps = span.depth / kDepthStep; step < steps; ++step) {
    const MxFp4Step weights = {span.chunks, step};
    const AmxRow::Step& row = span.row.steps[step];
    Floats sums[kStripVectors];
    row.unit > 0.0f ? SumInIntegers(weights, row, sums) : SumInFloats(weights, row, sums);
    for (int v = 0; v < kStripVectors; ++v) {
      totals[v] = hn::MulAdd(sums[v], weights.Scale(v), totals[v]);
    }
  }
  for (int v = 0; v < kStripVectors; ++v) hn::Store(totals[v], kF32, span.sums + v * kLanes);
}

template <Encoding kEncoding>
HWY_NOINLINE void MultiplyOneRow(const AmxSpan& span) {
  if (!span.row.prepared) PrepareRow<kEncoding>(span);
  if (kEncoding == Encoding::kMxFp4 && IsModerate(span.row, span.scale_exponents)) {
    return MultiplyModerateRow(span);
  }
  alignas(64) float chunk_sums[kSpanChunks][kStripCols];

  constexpr unsigned kFlushSubnormals = 0x8040;  // MXCSR's FTZ and DAZ bits
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kFlushSubnormals);
  for (int step = 0; step < span.depth / kDepthStep; ++step) {
    const auto& operands = span.row.steps[step].values;
    float* sums = span.chunk_scales ? chunk_sums[step / kChunkSteps] : span.sums;
    const bool starts = span.chunk_scales ? step % kChunkSteps == 0 : step == 0;
    for (int v = 0; v < kStripVectors; ++v, sums += kLanes) {
      Floats even = hn::Zero(kF32);
      Floats odd = hn::Zero(kF32);
      DecodeWords<kEncoding>(span.chunks, step, v, [&](int i, Floats word) HWY_ATTR {
        even = hn::MulAdd(hn::Set(kF32, operands[0][i]), EvenValues(word), even);
        odd = hn::MulAdd(hn::Set(kF32, operands[1][i]), OddValues(word), odd);
      });
      const Floats before = starts ? hn::Zero(kF32) : hn::Load(kF32, sums);
      hn::Store(hn::Add(before, hn::Add(even, odd)), kF32, sums);
    }
  }
  _mm_setcsr(mode);

  for (int chunk = 0; span.chunk_scales && chunk * kChunk < span.depth; ++chunk) {
    AddScaledChunk<4>(span, chunk, 0, 1, 0, chunk_sums[chunk]);
  }
}

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
