// The AMX target's kernels for a lone row, which reads its weights faster without tiles.
//
// The row must have the bits that tiles would give it. Intel's manual defines those: in each step,
// the words' lower and upper halves have a chain of fused multiply-adds each, the two chains are
// added, and that is added to the sum.
#include <cstdint>

#include "kernels/cpu/kernels.h"

#if defined(QMM_CPU_AMX_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_AMX_ROW_INL_H
#undef QMM_CPU_AMX_ROW_INL_H
#else
#define QMM_CPU_AMX_ROW_INL_H
#endif

#include "kernels/cpu/amx_integers-inl.h"
#include "kernels/cpu/amx_span-inl.h"

#if QMM_AVX512
HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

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
    if constexpr (Source<kEncoding>::kLayout.fp4())
      IntegerSums<kEncoding>::Prepare(row.steps[step]);
  }
  row.prepared = true;
  row.least = hn::GetLane(AsFloats(hn::MinOfLanes(kI32, least)));
  row.greatest = hn::GetLane(AsFloats(hn::MaxOfLanes(kI32, greatest)));
}

// Whether every value is zero or so near to one that no sum of a span's products with FP4 weights
// can overflow or be subnormal, either with the weights' scales or without them. The scales are at
// most 2^scale_exponents, and multiples of its reciprocal.
HWY_INLINE bool IsModerate(const AmxRow& row, int scale_exponents) {
  // Every sum is a multiple of an operand's last place, 2^-7, times the smallest code, 2^-1. None
  // exceeds 2^10 products with the largest code, which is below 2^3.
  return row.least >= Pow2(-126 + 8 + scale_exponents) &&
         row.greatest <= Pow2(127 - 13 - scale_exponents);
}

// The value of each lane's code number `nibble`. A load from a later byte saves a shift. It stays
// within the strip, whose scales follow its codes.
HWY_INLINE Floats Fp4Values(const uint8_t* codes, int nibble) {
  constexpr int kNibblesPerLoad = 4;
  const int shift = nibble % kNibblesPerLoad;
  Bytes loaded = hn::LoadU(kU8, codes + (nibble - shift) / 2);
  asm("" : "+v"(loaded.raw));  // GCC would repeat the load, which spans two lines, for each shift
  return Float32Arithmetic::Fp4::Word(loaded, shift);
}

// A block's sums, times its scales. Where those are powers of two and the row IsModerate, they
// change no rounding, so they need not multiply each weight.
template <bool kScalesEachWeight, typename Weights>
HWY_INLINE void SumInFloats(const Weights weights, const AmxRow::Step& row, int block,
                            Floats (&sums)[kStripVectors]) {
  Floats scales[kStripVectors];
  Floats chains[kStripVectors][2];
  for (int v = 0; v < kStripVectors; ++v) {
    scales[v] = weights.Scale(block, v);
    chains[v][0] = chains[v][1] = hn::Zero(kF32);
  }
  HWY_UNROLL(4)
  for (int load = block * Weights::kBlockLoads; load < (block + 1) * Weights::kBlockLoads; ++load) {
    weights.ReadAhead(load);
    HWY_UNROLL(4)
    for (int v = 0; v < kStripVectors; ++v) {
      HWY_UNROLL(8)
      for (int nibble = 0; nibble < 8; ++nibble) {
        const auto [half, word] = Weights::PlaceOf(load, nibble);
        Floats values = Fp4Values(weights.Codes(load, v), nibble);
        if (kScalesEachWeight) values = hn::Mul(values, scales[v]);
        chains[v][half] =
            hn::MulAdd(hn::Set(kF32, row.values[half][word]), values, chains[v][half]);
      }
      // Or GCC would decode the whole step first, and spill it.
      asm volatile("" : "+v"(chains[v][0].raw), "+v"(chains[v][1].raw));
    }
  }
  for (int v = 0; v < kStripVectors; ++v) {
    sums[v] = Weights::kBlocks == 2 ? chains[v][block] : hn::Add(chains[v][0], chains[v][1]);
    if (!kScalesEachWeight) sums[v] = hn::Mul(sums[v], scales[v]);
  }
}

template <Encoding kEncoding>
HWY_INLINE void SumFp4Row(const AmxSpan& span) {
  using Weights = WeightsStep<kEncoding>;
  constexpr bool kMx = Weights::kLayout.mx();
  constexpr int kE4M3Exponents = 17;  // its least value is 2^-9, and may be divided by kE4M3Gain
  const bool moderate = IsModerate(span.row, kMx ? span.scale_exponents : kE4M3Exponents);
  Floats totals[kStripVectors];
  for (Floats& total : totals) total = hn::Zero(kF32);
  for (size_t step = 0, steps = span.depth / kDepthStep; step < steps; ++step) {
    const Weights weights = {span.chunks, step};
    const AmxRow::Step& row = span.row.steps[step];
    Floats sums[Weights::kBlocks][kStripVectors];
    HWY_UNROLL(2)
    for (int block = 0; block < Weights::kBlocks; ++block) {
      if (moderate && row.units[block] > 0.0f) {
        IntegerSums<kEncoding>::Sum(weights, row, block, sums[block]);
      } else if (moderate && kMx) {
        SumInFloats<false>(weights, row, block, sums[block]);
      } else {
        SumInFloats<true>(weights, row, block, sums[block]);
      }
    }
    for (int v = 0; v < kStripVectors; ++v) {
      if constexpr (Weights::kBlocks == 2) sums[0][v] = hn::Add(sums[0][v], sums[1][v]);
      totals[v] = hn::Add(totals[v], sums[0][v]);
    }
  }
  for (int v = 0; v < kStripVectors; ++v) hn::Store(totals[v], kF32, span.sums + v * kLanes);
}

// Leaves each chunk's sums in `chunk_sums` if they have scales of their own.
template <Encoding kEncoding>
HWY_INLINE void SumFp8Row(const AmxSpan& span, float (&chunk_sums)[kSpanChunks][kStripCols]) {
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
}

template <Encoding kEncoding>
HWY_NOINLINE void MultiplyOneRow(const AmxSpan& span) {
  if (!span.row.prepared) PrepareRow<kEncoding>(span);
  alignas(64) float chunk_sums[kSpanChunks][kStripCols];

  constexpr unsigned kFlushSubnormals = 0x8040;  // MXCSR's FTZ and DAZ bits
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kFlushSubnormals);
  if constexpr (Source<kEncoding>::kLayout.fp4()) {
    SumFp4Row<kEncoding>(span);
  } else {
    SumFp8Row<kEncoding>(span, chunk_sums);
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
