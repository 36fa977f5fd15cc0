// How the AMX kernels read a span. Weights are packed as for BF16Arithmetic, and vector code
// decodes them into BF16 with their one-byte block scales multiplied in, which is exact.
#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/cpu/kernels.h"

#if defined(QMM_CPU_AMX_SPAN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_AMX_SPAN_INL_H
#undef QMM_CPU_AMX_SPAN_INL_H
#else
#define QMM_CPU_AMX_SPAN_INL_H
#endif

#include "kernels/cpu/gemm-inl.h"

#if QMM_AVX512
HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

// A step is the 32 values of K that one tile instruction multiplies.
inline constexpr int kTileRows = 16;
inline constexpr int kChunkSteps = kChunk / kDepthStep;
inline constexpr int kRowWords = kChunk / 2;
static_assert(kDepthStep == 2 * kTileRows && kLanes == kTileRows);

HWY_INLINE const float* OperandsAt(const AmxSpan& span, int step, int row) {
  return span.words + (step / kChunkSteps * span.chunk_stride + row) * kRowWords +
         step % kChunkSteps * kTileRows;
}

template <Encoding kEncoding>
using Source = PackedSource<BF16Arithmetic, kEncoding>;

// The first and the second of the two BF16 values in each lane.
HWY_INLINE Floats EvenValues(Floats pairs) { return AsFloats(hn::ShiftLeft<16>(AsInts(pairs))); }
HWY_INLINE Floats OddValues(Floats pairs) { return hn::And(pairs, AsFloats(Splat(0xFFFF0000))); }

// The lower half of each lane of `lower`, and the upper half of `upper`.
HWY_INLINE Ints JoinHalves(Ints lower, Ints upper) {
  return AsInts(hn::OddEven(hn::BitCast(kU16, upper), hn::BitCast(kU16, lower)));
}

// Two BF16 values in each lane, times that lane's scale.
HWY_INLINE Floats ScalePairs(Floats pairs, Floats scale) {
  const Ints even = ShiftInZeros<16>(AsInts(hn::Mul(EvenValues(pairs), scale)));
  return hn::Or(hn::Mul(OddValues(pairs), scale), AsFloats(even));
}

// Decodes E2M1 codes times a scale for each half of a lane, without multiplying. A value is a power
// of two or 1.5 times one, so its product's bits are those of the scale, or of 1.5 times the scale,
// plus an exponent. The table holds the values under the largest scale, and a saturating
// subtraction brings them down, which leaves zero at zero.
template <bool kPowerOfTwo>
class ScaledFp4 {
 public:
  HWY_INLINE ScaledFp4(Floats lower, Floats upper)
      : for_ones_(Distances(lower, upper, 1.0f)), for_halves_(Distances(lower, upper, 1.5f)) {}

  HWY_INLINE Floats Word(Bytes codes, int i) const {
    const Words values{
        _mm512_permutexvar_epi16(SkipNibbles(codes, i), hn::Load(kU16, kValues.data()).raw)};
    const auto has_half = hn::TestBit(values, hn::Set(kU16, 0x40));
    return AsFloats(hn::SaturatedSub(
        values, kPowerOfTwo ? for_ones_ : hn::IfThenElse(has_half, for_halves_, for_ones_)));
  }

 private:
  using Words = hn::Vec<hn::ScalableTag<uint16_t>>;

  static constexpr float kLargestScale = Pow2(kAmxScaleExponents);
  alignas(64) static constexpr std::array<uint16_t, 32> kValues = [] {
    std::array<uint16_t, 32> table;
    for (int code = 0; code < 32; ++code) {
      table[code] = code % 8 == 0 ? 0 : EncodeBF16(E2M1::Decode(code) * kLargestScale);
    }
    return table;
  }();

  // What to subtract from the table's values that have this significand, in the upper half of a
  // lane.
  static HWY_INLINE Ints Distance(Floats scale, float significand) {
    const Floats product = significand == 1.0f ? scale : hn::Mul(scale, hn::Set(kF32, significand));
    Ints distance = hn::Sub(Splat(ToBits(kLargestScale * significand)), AsInts(product));
    if constexpr (!kPowerOfTwo) {
      distance = hn::IfThenElse(hn::Eq(AsInts(scale), Splat(0)), Splat(~0u), distance);
    }
    return distance;
  }
  static HWY_INLINE Words Distances(Floats lower, Floats upper, float significand) {
    return hn::BitCast(kU16, JoinHalves(ShiftInZeros<16>(Distance(lower, significand)),
                                        Distance(upper, significand)));
  }

  const Words for_ones_;
  const Words for_halves_;
};

// Prefetches kBytes or a little more, from further on in memory than `at`.
template <Encoding kEncoding, int kBytes>
HWY_INLINE void PrefetchBeyond(const uint8_t* at) {
  constexpr int kNearAhead = 3072;  // past the end of the step, which a kernel reads across
  Prefetch<kBytes>(at + kNearAhead);

  // The second-level cache fills faster from several pages at once, so take a line of each in turn.
  // More pages waste more where a thread's weights end, which FP4's do twice as often.
  constexpr uintptr_t kPages = Source<kEncoding>::kLayout.fp4() ? 2 : 8;
  constexpr uintptr_t kPage = 4096, kWindow = kPages * kPage, kGroup = 4 * kCacheLine;
  const auto offset = [](uintptr_t turn) {
    return turn % kPages * kPage + turn / kPages * kCacheLine;
  };
  HWY_UNROLL(2)
  for (int done = 0; done < kBytes; done += kGroup) {
    const uintptr_t far = reinterpret_cast<uintptr_t>(at + kWindow + kPage + done) & -kGroup;
    const uintptr_t first = (far & -kWindow) + offset(far % kWindow / kCacheLine);
    for (uintptr_t i = 0; i < kGroup / kCacheLine; ++i) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const char*>(first) + offset(i), 0, 2);
    }
  }
}

// Where one of a step's values is among the tile instruction's 16 words.
struct WordHalf {
  int half;
  int word;
};

// One step of a span's weights.
template <Encoding kEncoding>
struct WeightsStep {
  using Packed = Source<kEncoding>;
  static constexpr ChunkLayout kLayout = Packed::kLayout;
  static constexpr int kLoads = kTileRows / Packed::kWords;  // for each vector of columns
  static constexpr int kBlocks = CeilDiv(kDepthStep, Packed::kBlock);
  static constexpr int kBlockLoads = kLoads / kBlocks;

  // A lane of FP4 codes has those of four even values of K, and then those of the odd ones.
  static constexpr int DepthOf(int load, int nibble) {
    return 8 * load + nibble % 4 * 2 + nibble / 4;
  }
  // The words' halves are summed apart. They usually have the even and the odd values of K. Where a
  // step has two blocks they have one each, so that a lone row's sums can do without the scales.
  static constexpr WordHalf PlaceOf(int load, int nibble) {
    if (kBlocks == 2) return {load / 2, load % 2 * 8 + nibble};
    return {nibble / 4, 4 * load + nibble % 4};
  }

  HWY_INLINE Packed chunk() const { return {chunks + index / kChunkSteps * kLayout.bytes()}; }
  HWY_INLINE Floats Scale(int block, int v) const {
    return chunk().Scale(index % kChunkSteps * kDepthStep / Packed::kBlock + block, v);
  }
  HWY_INLINE const uint8_t* Codes(int load, int v) const {
    return chunk().CodesAt(index % kChunkSteps * kLoads + load, v);
  }

  // The FP4 codes of four words, each in the half of its lane that PlaceOf gives.
  HWY_INLINE Bytes CodesOfWords(int group, int v) const {
    if (kBlocks == 1) return hn::Load(kU8, Codes(group, v));
    const Ints first = AsInts(hn::Load(kU8, Codes(group / 2, v)));
    const Ints second = AsInts(hn::Load(kU8, Codes(2 + group / 2, v)));
    return hn::BitCast(kU8, group % 2 == 0 ? JoinHalves(first, hn::ShiftLeft<16>(second))
                                           : JoinHalves(ShiftInZeros<16>(first), second));
  }

  // Keeps the prefetches level with a kernel that is about to read one quarter of the step.
  HWY_INLINE void ReadAhead(int quarter) const {
    constexpr int kQuarterBytes = kLayout.code_bytes(kDepthStep) / 4;
    const size_t before = index % kChunkSteps * 4 + quarter;
    if (before == 0) PrefetchBeyond<kEncoding, kLayout.scale_bytes()>(chunk().chunk);
    PrefetchBeyond<kEncoding, kQuarterBytes>(chunk().CodesAt(0, 0) + before * kQuarterBytes);
  }

  const uint8_t* chunks;
  size_t index;
};

// Decodes one step of the span's weights for one vector of columns, and passes each of its 16 words
// to `use`, with the word's index.
template <Encoding kEncoding, typename Use>
HWY_INLINE void DecodeWords(const uint8_t* chunks, size_t step, int v, Use use) {
  using Weights = WeightsStep<kEncoding>;
  const Weights weights = {chunks, step};
  weights.ReadAhead(v);
  const Floats scale = weights.Scale(0, v);
  if constexpr (Weights::kLayout.fp4()) {
    const ScaledFp4<Weights::kLayout.mx()> fp4(scale, weights.Scale(Weights::kBlocks - 1, v));
    HWY_UNROLL(4)
    for (int group = 0; group < 4; ++group) {
      const Bytes codes = weights.CodesOfWords(group, v);
      HWY_UNROLL(4)
      for (int i = 0; i < 4; ++i) use(4 * group + i, fp4.Word(codes, i));
    }
  } else {
    HWY_UNROLL(8)
    for (int load = 0; load < Weights::kLoads; ++load) {
      const Bytes codes = hn::Load(kU8, weights.Codes(load, v));
      HWY_UNROLL(2)
      for (int i = 0; i < 2; ++i) {
        const Floats word = BF16Arithmetic::Fp8::Word(codes, i);
        use(2 * load + i, Weights::kLayout.mx() ? ScalePairs(word, scale) : word);
      }
    }
  }
}

// Adds a chunk's sums, times its float32 scales, to kVectors vectors of some of the span's rows.
// `chunk_sums` has the same stride as the span's sums.
template <int kVectors>
HWY_INLINE void AddScaledChunk(const AmxSpan& span, int chunk, int first_row, int rows,
                               int first_vector, const float* chunk_sums) {
  using Packed = Source<Encoding::kFp8>;
  const Packed weights = {span.chunks + chunk * Packed::kLayout.bytes()};
  Floats scales[kVectors];
  for (int v = 0; v < kVectors; ++v) scales[v] = weights.Scale(0, first_vector + v);
  const float* a_scales = span.a_scales + chunk * span.chunk_stride + first_row;
  float* sums = span.sums + first_row * kStripCols + first_vector * kLanes;
  for (int r = 0; r < rows; ++r) {
    const Floats a_scale = hn::Set(kF32, a_scales[r]);
    for (int v = 0; v < kVectors; ++v) {
      const int at = r * kStripCols + v * kLanes;
      const Floats sum = hn::Mul(hn::Load(kF32, chunk_sums + at), a_scale);
      const Floats before = chunk == 0 ? hn::Zero(kF32) : hn::Load(kF32, sums + at);
      hn::Store(hn::MulAdd(sum, scales[v], before), kF32, sums + at);
    }
  }
}

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
