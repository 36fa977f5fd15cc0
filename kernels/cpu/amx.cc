// The GEMM kernels for Intel's AMX. Weights are packed as for BF16Arithmetic, and vector code
// decodes them into BF16 tiles with their one-byte block scales multiplied in, which is exact.
//
// Every M does the same operations in the same order of K, and a tile instruction treats each row
// by itself, so a row's bits do not depend on the rows beside it.
#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/amx.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/gemm-inl.h"

#if QMM_AVX512
#include "kernels/cpu/amx_instructions.h"

HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {
namespace {

using namespace amx;  // NOLINT(google-build-using-namespace)

// A step is the 32 values of K that one instruction multiplies.
constexpr int kTileRows = 16;
constexpr int kBlockRows = 2 * kTileRows;
constexpr int kChunkSteps = kChunk / kDepthStep;
constexpr int kRowWords = kChunk / 2;
constexpr int kOperandStride = kRowWords * sizeof(float);
constexpr int kSumStride = kStripCols * sizeof(float);
static_assert(kDepthStep == 2 * kTileRows && kLanes == kTileRows);

// ---- Decoding ----

template <Encoding kEncoding>
using Source = PackedSource<BF16Arithmetic, kEncoding>;

// The first and the second of the two BF16 values in each lane.
HWY_INLINE Floats EvenValues(Floats pairs) { return AsFloats(hn::ShiftLeft<16>(AsInts(pairs))); }
HWY_INLINE Floats OddValues(Floats pairs) { return hn::And(pairs, AsFloats(Splat(0xFFFF0000))); }

// Two BF16 values in each lane, times that lane's scale.
HWY_INLINE Floats ScalePairs(Floats pairs, Floats scale) {
  const Ints even = ShiftInZeros<16>(AsInts(hn::Mul(EvenValues(pairs), scale)));
  return hn::Or(hn::Mul(OddValues(pairs), scale), AsFloats(even));
}

// Decodes E2M1 codes times a scale for each lane, without multiplying. A value is a power of two
// or 1.5 times one, so its product's bits are those of the scale, or of 1.5 times the scale, plus
// an exponent. The table holds the values under the largest scale, and a saturating subtraction
// brings them down, which leaves zero at zero.
template <bool kPowerOfTwo>
class ScaledFp4 {
 public:
  HWY_INLINE explicit ScaledFp4(Floats scale)
      : for_ones_(Distance(scale, 1.0f)), for_halves_(Distance(scale, 1.5f)) {}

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

  // What to subtract from the table's values that have this significand, in both halves of a lane.
  static HWY_INLINE Words Distance(Floats scale, float significand) {
    const Floats product = significand == 1.0f ? scale : hn::Mul(scale, hn::Set(kF32, significand));
    Ints distance = hn::Sub(Splat(ToBits(kLargestScale * significand)), AsInts(product));
    if constexpr (!kPowerOfTwo) {
      distance = hn::IfThenElse(hn::Eq(AsInts(scale), Splat(0)), Splat(~0u), distance);
    }
    return hn::BitCast(kU16, hn::Or(distance, ShiftInZeros<16>(distance)));
  }

  const Words for_ones_;
  const Words for_halves_;
};

// Prefetches kBytes or a little more, from further on in memory than `at`.
template <int kBytes>
HWY_INLINE void PrefetchBeyond(const uint8_t* at) {
  constexpr int kNearAhead = 1024;
  constexpr int kFarAhead = 12288;
  Prefetch<kBytes>(at + kNearAhead);
  // The second-level cache fills faster from two pages at once, so take a line of each in turn.
  constexpr uintptr_t kPage = 4096, kWindow = 2 * kPage, kGroup = 4 * kCacheLine;
  HWY_UNROLL(2)
  for (int done = 0; done < kBytes; done += kGroup) {
    const uintptr_t far = reinterpret_cast<uintptr_t>(at + kFarAhead + done) & -kGroup;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const char* first = reinterpret_cast<const char*>((far & -kWindow) + far % kWindow / 2);
    for (int i = 0; i < 4; ++i)
      __builtin_prefetch(first + i / 2 * kCacheLine + i % 2 * kPage, 0, 2);
  }
}

// Keeps the prefetches level with a kernel that is about to read one quarter of a step.
template <Encoding kEncoding>
HWY_INLINE void ReadAhead(const uint8_t* chunks, int step, int quarter) {
  constexpr ChunkLayout kLayout = Source<kEncoding>::kLayout;
  constexpr int kQuarterBytes = kLayout.code_bytes(kDepthStep) / 4;
  const uint8_t* chunk = chunks + step / kChunkSteps * kLayout.bytes();
  const int index = step % kChunkSteps * 4 + quarter;
  if (index == 0) PrefetchBeyond<kLayout.scale_bytes()>(chunk);
  PrefetchBeyond<kQuarterBytes>(chunk + kLayout.scale_bytes() + index * kQuarterBytes);
}

// Decodes one step of the span's weights for one vector of columns, and passes each of its 16 words
// to `use`, with the word's index.
template <Encoding kEncoding, typename Use>
HWY_INLINE void DecodeWords(const uint8_t* chunks, int step, int v, Use use) {
  using Packed = Source<kEncoding>;
  constexpr ChunkLayout kLayout = Packed::kLayout;
  constexpr int kBlock = std::min(Packed::kBlock, kDepthStep);
  constexpr int kLoadDepth = 2 * Packed::kWords;  // the values of K in one vector of codes
  ReadAhead<kEncoding>(chunks, step, v);

  const Packed weights = {chunks + step / kChunkSteps * kLayout.bytes()};
  HWY_UNROLL(2)
  for (int offset = 0; offset < kDepthStep; offset += kBlock) {
    const int k = step % kChunkSteps * kDepthStep + offset;
    const Floats scale = weights.Scale(k / Packed::kBlock, v);
    const ScaledFp4<kLayout.mx()> fp4(scale);
    HWY_UNROLL(8)
    for (int load = 0; load < kBlock / kLoadDepth; ++load) {
      const Bytes codes = weights.Codes(k / kLoadDepth + load, v);
      HWY_UNROLL(4)
      for (int i = 0; i < Packed::kWords; ++i) {
        Floats word = kLayout.fp4() ? fp4.Word(codes, i) : Packed::Decoder::Word(codes, i);
        if (kEncoding == Encoding::kMxFp8) word = ScalePairs(word, scale);
        use(offset / 2 + load * Packed::kWords + i, word);
      }
    }
  }
}

// Decodes one step of the span's weights into the panel, which holds a chunk's steps.
template <Encoding kEncoding>
void DecodeStep(const uint8_t* chunks, int step, AmxPanel& panel) {
  for (int v = 0; v < kStripVectors; ++v) {
    float* tile = panel.tiles[step % kChunkSteps][v];
    DecodeWords<kEncoding>(chunks, step, v, [tile](int i, Floats word) HWY_ATTR {
      hn::Store(word, kF32, tile + i * kLanes);
    });
  }
}

struct Decoder {
  void (*decode_step)(const uint8_t* chunks, int step, AmxPanel& panel);
  int chunk_bytes;
};

// ---- Multiplying ----

// Tiles 0 to 3 hold sums, and each of the kernels below says how it uses the others.
void Configure(const std::array<int, 8>& rows) {
  struct alignas(64) {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  for (int tile = 0; tile < 8; ++tile) {
    config.row_bytes[tile] = kVectorBytes;
    config.rows[tile] = rows[tile];
  }
  LdTileCfg(&config);
}

HWY_INLINE const float* OperandsAt(const AmxSpan& span, int step, int row) {
  return span.words + (step / kChunkSteps * span.chunk_stride + row) * kRowWords +
         step % kChunkSteps * kTileRows;
}

HWY_INLINE int StepsIn(const AmxSpan& span, int chunk) {
  return std::min(kChunk, span.depth - chunk * kChunk) / kDepthStep;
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

// A span of one row as float32. Each step has its even values of K, and then its odd ones.
using RowOperands = float[kSpanChunks * kChunkSteps][2][kLanes];

// Whether every value is zero or so near to one that no sum of a span's products with MXFP4 weights
// can overflow or be subnormal, either with the weights' scales or without them.
HWY_INLINE bool AreModerate(const RowOperands& operands, int steps, int scale_exponents) {
  // Every sum is a multiple of an operand's last place, 2^-7, times the smallest code, 2^-1. None
  // exceeds 2^10 products with the largest code, which is below 2^3.
  const Floats least = hn::Set(kF32, Pow2(-126 + 8 + scale_exponents));
  const Floats greatest = hn::Set(kF32, Pow2(127 - 13 - scale_exponents));
  auto moderate = hn::FirstN(kF32, kLanes);
  for (int step = 0; step < steps; ++step) {
    for (const float* values : operands[step]) {
      const Floats x = hn::Abs(hn::Load(kF32, values));
      const auto in_range = hn::And(hn::Ge(x, least), hn::Le(x, greatest));
      moderate = hn::And(moderate, hn::Or(in_range, hn::Eq(x, hn::Zero(kF32))));
    }
  }
  return hn::AllTrue(kF32, moderate);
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

// MultiplyOneRow for operands that AreModerate. A power of two then changes no rounding, so a scale
// can multiply a step's sum in place of its weights, and a code is decoded by a single lookup.
HWY_INLINE void MultiplyModerateRow(const AmxSpan& span, const RowOperands& operands) {
  using Packed = Source<Encoding::kMxFp4>;
  constexpr int kLoads = kTileRows / Packed::kWords;
  static_assert(Packed::kBlock == kDepthStep && kLoads == kStripVectors);
  Floats sums[kStripVectors];
  for (Floats& sum : sums) sum = hn::Zero(kF32);
  for (int step = 0; step < span.depth / kDepthStep; ++step) {
    const Packed weights = {span.chunks + step / kChunkSteps * Packed::kLayout.bytes()};
    const int block = step % kChunkSteps;
    Floats even[kStripVectors];
    Floats odd[kStripVectors];
    for (int v = 0; v < kStripVectors; ++v) even[v] = odd[v] = hn::Zero(kF32);
    HWY_UNROLL(4)
    for (int load = 0; load < kLoads; ++load) {
      ReadAhead<Encoding::kMxFp4>(span.chunks, step, load);
      HWY_UNROLL(4)
      for (int v = 0; v < kStripVectors; ++v) {
        // A lane has the codes of four even values of K, and then those of the odd ones.
        const uint8_t* codes = weights.CodesAt(block * kLoads + load, v);
        HWY_UNROLL(4)
        for (int i = 0; i < Packed::kWords; ++i) {
          const int k = load * Packed::kWords + i;
          even[v] = hn::MulAdd(hn::Set(kF32, operands[step][0][k]), Fp4Values(codes, i), even[v]);
          odd[v] = hn::MulAdd(hn::Set(kF32, operands[step][1][k]), Fp4Values(codes, 4 + i), odd[v]);
        }
        // Or GCC would decode the whole step first, and spill it.
        asm volatile("" : "+v"(even[v].raw), "+v"(odd[v].raw));
      }
    }
    for (int v = 0; v < kStripVectors; ++v) {
      sums[v] = hn::MulAdd(hn::Add(even[v], odd[v]), weights.Scale(block, v), sums[v]);
    }
  }
  for (int v = 0; v < kStripVectors; ++v) hn::Store(sums[v], kF32, span.sums + v * kLanes);
}

// One row needs no tiles, and reads its weights faster without them. This does what Intel's manual
// defines TDPBF16PS to do, operation for operation, so the row has the bits that tiles give it.
template <Encoding kEncoding>
HWY_NOINLINE void MultiplyOneRow(const AmxSpan& span) {
  const int steps = span.depth / kDepthStep;
  alignas(64) RowOperands operands;
  for (int step = 0; step < steps; ++step) {
    const Floats pairs = hn::Load(kF32, OperandsAt(span, step, 0));
    hn::Store(EvenValues(pairs), kF32, operands[step][0]);
    hn::Store(OddValues(pairs), kF32, operands[step][1]);
  }
  if (kEncoding == Encoding::kMxFp4 && AreModerate(operands, steps, span.scale_exponents)) {
    return MultiplyModerateRow(span, operands);
  }
  alignas(64) float chunk_sums[kSpanChunks][kStripCols];

  constexpr unsigned kFlushSubnormals = 0x8040;  // MXCSR's FTZ and DAZ bits
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kFlushSubnormals);
  for (int step = 0; step < steps; ++step) {
    float* sums = span.chunk_scales ? chunk_sums[step / kChunkSteps] : span.sums;
    const bool starts = span.chunk_scales ? step % kChunkSteps == 0 : step == 0;
    for (int v = 0; v < kStripVectors; ++v, sums += kLanes) {
      Floats even = hn::Zero(kF32);
      Floats odd = hn::Zero(kF32);
      DecodeWords<kEncoding>(span.chunks, step, v, [&](int i, Floats word) HWY_ATTR {
        even = hn::MulAdd(hn::Set(kF32, operands[step][0][i]), EvenValues(word), even);
        odd = hn::MulAdd(hn::Set(kF32, operands[step][1][i]), OddValues(word), odd);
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

// Up to 16 rows by a whole strip, where reading the weights takes most of the time. Each step is
// decoded while the one before it multiplies. Tile 4 holds operands, and 5 to 7 hold weights.
void MultiplyFewRows(const AmxSpan& span, const Decoder& decoder, AmxPanel& panel) {
  const int rows = span.rows;
  const int steps = span.depth / kDepthStep;
  const int run = span.chunk_scales ? kChunkSteps : steps;
  alignas(64) float chunk_sums[kTileRows * kStripCols];
  float* const out = span.chunk_scales ? chunk_sums : span.sums;

  Configure({rows, rows, rows, rows, rows, kTileRows, kTileRows, kTileRows});
  decoder.decode_step(span.chunks, 0, panel);
  for (int first = 0; first < steps; first += run) {
    TileZero<0>(), TileZero<1>(), TileZero<2>(), TileZero<3>();
    for (int step = first; step < std::min(first + run, steps); ++step) {
      if (step + 1 < steps) decoder.decode_step(span.chunks, step + 1, panel);
      const auto& weights = panel.tiles[step % kChunkSteps];
      TileLoadD<4>(OperandsAt(span, step, 0), kOperandStride);
      TileLoadD<5>(weights[0], kVectorBytes), TDpBF16PS<0, 4, 5>();
      TileLoadD<6>(weights[1], kVectorBytes), TDpBF16PS<1, 4, 6>();
      TileLoadD<7>(weights[2], kVectorBytes), TDpBF16PS<2, 4, 7>();
      TileLoadD<5>(weights[3], kVectorBytes), TDpBF16PS<3, 4, 5>();
    }
    TileStoreD<0>(out, kSumStride), TileStoreD<1>(out + kLanes, kSumStride);
    TileStoreD<2>(out + 2 * kLanes, kSumStride), TileStoreD<3>(out + 3 * kLanes, kSumStride);
    if (span.chunk_scales) AddScaledChunk<4>(span, first / kChunkSteps, 0, rows, 0, chunk_sums);
  }
}

// Spreads prefetches over the steps that multiply a block of rows. A tile's load waits for the
// instructions that read the tile before, so a miss of the first-level cache stalls the multiplier.
struct Prefetcher {
  static constexpr int kSteps = 2 * kChunkSteps;
  static constexpr int kOperandBytes = kBlockRows * kOperandStride / kSteps;

  HWY_INLINE void Step() {
    Prefetch<kOperandBytes>(operands);
    operands += kOperandBytes;
    for (int i = 0; i < weight_lines; ++i, weights += kCacheLine) __builtin_prefetch(weights, 0, 2);
  }

  const uint8_t* weights;             // the next chunk's
  int weight_lines;                   // in each step
  const uint8_t* operands = nullptr;  // the next block's
};

// Up to 32 rows by half a strip, over the chunk in the panel. Tiles 4 and 5 hold the operands of
// the upper and the lower rows, and 6 and 7 hold weights.
template <bool kLowerRows>
HWY_INLINE void MultiplyBlock(const AmxSpan& span, const AmxPanel& panel, int chunk, int row,
                              int rows, int vector, Prefetcher& prefetcher) {
  constexpr int kLower = kTileRows * kStripCols;
  alignas(64) float chunk_sums[2 * kLower];
  float* const out =
      span.chunk_scales ? chunk_sums : span.sums + row * kStripCols + vector * kLanes;
  if (span.chunk_scales || chunk == 0) {
    TileZero<0>(), TileZero<1>(), TileZero<2>(), TileZero<3>();
  } else {
    TileLoadD<0>(out, kSumStride), TileLoadD<1>(out + kLanes, kSumStride);
    if constexpr (kLowerRows) {
      TileLoadD<2>(out + kLower, kSumStride), TileLoadD<3>(out + kLower + kLanes, kSumStride);
    }
  }
  for (int step = 0; step < StepsIn(span, chunk); ++step) {
    const float* operands = OperandsAt(span, chunk * kChunkSteps + step, row);
    TileLoadD<4>(operands, kOperandStride);
    TileLoadD<6>(panel.tiles[step][vector], kVectorBytes), TDpBF16PS<0, 4, 6>();
    TileLoadD<7>(panel.tiles[step][vector + 1], kVectorBytes), TDpBF16PS<1, 4, 7>();
    if constexpr (kLowerRows) {
      TileLoadD<5>(operands + kTileRows * kRowWords, kOperandStride);
      TDpBF16PS<2, 5, 6>(), TDpBF16PS<3, 5, 7>();
    }
    prefetcher.Step();
  }
  TileStoreD<0>(out, kSumStride), TileStoreD<1>(out + kLanes, kSumStride);
  if constexpr (kLowerRows) {
    TileStoreD<2>(out + kLower, kSumStride), TileStoreD<3>(out + kLower + kLanes, kSumStride);
  }
  if (span.chunk_scales) AddScaledChunk<2>(span, chunk, row, rows, vector, out);
}

// Decodes each chunk into the first-level cache, and runs all the rows over it.
void MultiplyManyRows(const AmxSpan& span, const Decoder& decoder, AmxPanel& panel) {
  const int chunks = CeilDiv(span.depth, kChunk);
  const int blocks = CeilDiv(span.rows, kBlockRows);
  const int weight_lines = CeilDiv(decoder.chunk_bytes, blocks * Prefetcher::kSteps * kCacheLine);
  int configured_rows = 0;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    for (int step = 0; step < StepsIn(span, chunk); ++step) {
      decoder.decode_step(span.chunks, chunk * kChunkSteps + step, panel);
    }
    const int next = (chunk + 1) % chunks;
    Prefetcher prefetcher = {next > 0 ? span.chunks + next * decoder.chunk_bytes : span.upcoming,
                             weight_lines};
    for (int row = 0; row < span.rows; row += kBlockRows) {
      const int rows = std::min(kBlockRows, span.rows - row);
      if (std::exchange(configured_rows, rows) != rows) {
        const int upper = std::min(rows, kTileRows);
        const int lower = std::max(rows - kTileRows, 1);
        Configure({upper, upper, lower, lower, upper, lower, kTileRows, kTileRows});
      }
      const bool last = row + rows == span.rows;
      prefetcher.operands = reinterpret_cast<const uint8_t*>(
          OperandsAt(span, (last ? next : chunk) * kChunkSteps, last ? 0 : row + rows));
      for (int vector = 0; vector < kStripVectors; vector += 2) {
        if (rows > kTileRows) {
          MultiplyBlock<true>(span, panel, chunk, row, rows, vector, prefetcher);
        } else {
          MultiplyBlock<false>(span, panel, chunk, row, rows, vector, prefetcher);
        }
      }
    }
  }
}

template <Encoding kEncoding>
void MultiplySpan(const AmxSpan& span, AmxPanel& panel) {
  static constexpr Decoder kDecoder = {DecodeStep<kEncoding>, Source<kEncoding>::kLayout.bytes()};
  if (span.rows == 1) return MultiplyOneRow<kEncoding>(span);
  (span.rows <= kTileRows ? MultiplyFewRows : MultiplyManyRows)(span, kDecoder, panel);
}

template <size_t... kIndex>
void AddMultipliers(GemmKernels& kernels, std::index_sequence<kIndex...> /*encodings*/) {
  ((kernels.encodings[kIndex].multiply_amx = MultiplySpan<kEncodings[kIndex]>), ...);
}

}  // namespace

bool AddAmx(GemmKernels& kernels) {
  if (!Enable()) return false;
  AddMultipliers(kernels, std::make_index_sequence<kEncodings.size()>());
  return true;
}

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
