// The GEMM kernels for Intel's AMX.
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
#include "kernels/cpu/amx_row-inl.h"
#include "kernels/cpu/amx_span-inl.h"

#if QMM_AVX512
#include "kernels/cpu/amx_instructions.h"

HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {
namespace {

using namespace amx;  // NOLINT(google-build-using-namespace)

constexpr int kBlockRows = 2 * kTileRows;
constexpr int kOperandStride = kRowWords * sizeof(float);
constexpr int kSumStride = kStripCols * sizeof(float);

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

HWY_INLINE int StepsIn(const AmxSpan& span, int chunk) {
  return std::min(kChunk, span.depth - chunk * kChunk) / kDepthStep;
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
  if (span.rows > kTileRows) return MultiplyManyRows(span, kDecoder, panel);
  span.rows == 1 ? MultiplyOneRow<kEncoding>(span) : MultiplyFewRows(span, kDecoder, panel);
  // Between a strip's last span and the next strip lie the scales and biases of its columns.
  if (span.upcoming != span.end) PrefetchBeyond<kEncoding, 2 * kSumStride>(span.end);
}

// StoreOperands, with each step's values where Weights::PlaceOf has them.
template <typename Weights>
bool StoreReordered(const Piece<float>& x, int count, float gain, int64_t stride, float* to) {
  alignas(64) static constexpr std::array<uint16_t, kDepthStep> kOrder = [] {
    std::array<uint16_t, kDepthStep> order;
    for (int i = 0; i < kDepthStep; ++i) {
      const auto [half, word] = Weights::PlaceOf(i / 8, i % 8);
      order[2 * word + half] = Weights::DepthOf(i / 8, i % 8);
    }
    return order;
  }();
  const bool safe = StoreOperands<BF16Arithmetic>(x, count, gain, stride, to);
  for (int k = 0; k < count; k += kDepthStep) {
    float* step = to + k / kChunk * stride + k % kChunk / 2;
    _mm512_store_si512(
        step, _mm512_permutexvar_epi16(hn::Load(kU16, kOrder.data()).raw, _mm512_load_si512(step)));
  }
  return safe;
}

// Only MX scales can send weights back to the vector kernels, which need the usual order.
template <Encoding kEncoding>
void AddMultiplier(EncodingKernels& kernels) {
  using Weights = WeightsStep<kEncoding>;
  kernels.multiply_amx = MultiplySpan<kEncoding>;
  if constexpr (Weights::kBlocks == 2) kernels.store_operands = StoreReordered<Weights>;
}

template <size_t... kIndex>
void AddMultipliers(GemmKernels& kernels, std::index_sequence<kIndex...> /*encodings*/) {
  (AddMultiplier<kEncodings[kIndex]>(kernels.encodings[kIndex]), ...);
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
