// The inner loops of the CPU back end, as one table of functions per SIMD target. They work on a
// piece that fits the first-level cache; the code that calls them knows nothing of vectors.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/cpu/layout.h"
#include "qmm/feed_forward.h"
#include "qmm/format.h"

namespace qmm::cpu {

inline constexpr int kCacheLine = 64;

// The most elements that a conversion takes at once.
inline constexpr int kPiece = 1024;

// Working storage for a piece. Conversions may read and write all of it, whatever their `count`.
template <typename T>
struct alignas(64) Piece : std::array<T, kPiece> {};

// Element i of a piece has the multiplier values[i >> shift].
struct Multipliers {
  const float* values;
  int shift;  // at least 4; kOneBlock when the whole piece shares values[0]
};
inline constexpr int kOneBlock = 30;

// Untyped pointers are to the caller's memory: any alignment, and no byte beyond `count` elements.
struct ConvertKernels {
  // The largest MagnitudeBits, NaN and infinity included.
  uint32_t (*measure)(DType dtype, const void* from, int count);
  // Pads with zeros to a multiple of 128, and returns what `measure` would.
  uint32_t (*widen)(DType dtype, const void* from, int count, Piece<float>& to);
  // Rounds to nearest even, after bringing values within the type's range if `saturate`.
  void (*narrow)(const float* from, int count, DType dtype, bool saturate, void* to);

  // Raises maxima[b] to the largest magnitude in block b of 16, 32 or 128 finite values.
  void (*raise_maxima)(const Piece<float>& x, int count, int block, Piece<float>& maxima);
  // MxBlockScale or NvFp4BlockScale, and DecodeScale times `global_scale`.
  void (*encode_scales)(const QuantizeOptions& options, float global_scale,
                        const Piece<float>& maxima, int count, Piece<uint8_t>& codes);
  void (*decode_scales)(Format format, float global_scale, const Piece<uint8_t>& codes, int count,
                        Piece<float>& values);

  // The codes of finite x / multiplier, as on the wire. `random` has a word per element, or is null
  // to round to nearest. Meanwhile, fetches `count` elements of two bytes at `upcoming` into cache.
  void (*encode)(Format format, const Piece<float>& x, int count, Multipliers multipliers,
                 const uint32_t* random, const void* upcoming, Piece<uint8_t>& codes);
  void (*decode)(Format format, const Piece<uint8_t>& codes, int count, Multipliers multipliers,
                 Piece<float>& x);
  // The four Philox words of each of `count` counters.
  void (*draw)(uint64_t seed, uint64_t first_counter, int count, uint32_t* words);
};

// Both kernels read and write whole vectors, so their rows need 32 values of padding.
struct LayerKernels {
  // The BF16 hidden row from a row of products, in which a separate gate's are the first half.
  void (*activate)(FeedForwardFormula formula, const float* products, int64_t cols,
                   uint16_t* hidden);
  void (*add_weighted)(const uint16_t* bf16, int count, float weight, Piece<float>& sums);
};

// One chunk of a strip, decoded so that many rows can share the work.
struct alignas(64) Panel {
  float words[kChunk * kMaxStripCols];
  float scales[kChunk / 16 * kMaxStripCols];
};

// A few rows of activations times one chunk of a strip.
struct Tile {
  const float* words;     // a chunk of operands per row, one row after another
  const float* a_scales;  // one per row; applied only where a block is the whole chunk
  int depth;              // how much of the chunk is inside the padded K
  float* sums;            // [rows, strip_cols], added to
};

inline constexpr int kMaxTileRows = 6;

// One chunk of a strip, decoded into AMX tiles of 16 pairs of K by 16 columns.
struct alignas(64) AmxPanel {
  float tiles[kChunk / 32][kMaxStripCols / 16][16 * 16];
};

// One span of a lone row, in the forms that its kernels read. Preparing it takes as long as reading
// kilobytes of weights, so a thread keeps it for the next strip.
struct AmxRow {
  struct alignas(64) Step {
    float values[2][16];  // in the lower and the upper halves of the tile instruction's words
    // For FP4 weights, the values again as integers in base 256. A step has one block or two.
    int8_t digits[3][32];
    int32_t offsets[2];  // for each block: cancels what makes the codes unsigned
    float units[2];      // for each block: of its integer sum, or zero if that might be inexact
  };

  Step steps[kSpanChunks * kChunk / kDepthStep];
  bool prepared = false;
  float least;  // of the nonzero magnitudes
  float greatest;
};

// Any number of rows of activations times one span of a strip.
struct AmxSpan {
  const uint8_t* chunks;
  const uint8_t* end;       // of the chunks
  const uint8_t* upcoming;  // the next span's chunks, to prefetch
  int depth;                // how much of the span is inside the padded K
  bool chunk_scales;        // whether each chunk's sum has float32 scales of its own
  int scale_exponents;      // MX scales are from 2^-scale_exponents to 2^scale_exponents
  const float* words;       // as in Tile, for the first chunk
  const float* a_scales;
  int64_t chunk_stride;  // in rows, from one chunk's words and a_scales to the next one's
  int rows;
  float* sums;  // [rows, strip_cols], overwritten
  AmxRow& row;  // a lone row's; the kernel prepares it, unless that is done
};

// The AMX kernels multiply MX scales into BF16 weights, and take those from 2^-64 to 2^64.
inline constexpr int kAmxScaleExponents = 64;

struct EncodingKernels {
  // The power of two by which decoded weights are too small. Activations are multiplied by it.
  float gain;
  // Stores x, rounded to BF16 and times `gain`, with `stride` words from one chunk to the next.
  // Returns whether every value is InSafeRange.
  bool (*store_operands)(const Piece<float>& x, int count, float gain, int64_t stride, float* to);
  // Places a strip's codes for a chunk, given as a row of wire bytes for each column.
  void (*pack)(const uint8_t (*columns)[kChunk], int depth, uint8_t* codes);
  void (*decode)(const uint8_t* chunk, int depth, Panel& panel);
  // Indexed by rows - 1. Both give the same bits; multiply_packed decodes in registers.
  std::array<void (*)(const uint8_t* chunk, const Tile& tile), kMaxTileRows> multiply_packed;
  std::array<void (*)(const Panel& panel, const Tile& tile), kMaxTileRows> multiply_panel;
  void (*multiply_amx)(const AmxSpan& span, AmxPanel& panel);  // null without AMX
};

// What the tiling needs to know of a target.
struct KernelShape {
  int strip_cols;         // four vectors
  int tile_rows;          // the most that multiply_panel takes
  int packed_rows;        // the most that multiply_packed takes
  int bundle_strips = 1;  // the most strips that share a span of operands while it is cached
};

// AMX multiplies faster than operands arrive from the shared cache, so several strips share them.
inline constexpr KernelShape kAmxShape = {
    .strip_cols = 64, .tile_rows = 32, .packed_rows = 16, .bundle_strips = 8};

struct GemmKernels {
  KernelShape shape;
  int operands_per_word;  // one float32, or two BF16
  std::array<EncodingKernels, kEncodings.size()> encodings;

  // Adds `sums` to `totals`.
  void (*carry)(const float* sums, int count, float* totals);
  // products = (totals * a_scale) * b_scales + bias, over one row of a strip.
  void (*scale)(const float* totals, float a_scale, const float* b_scales, const float* bias,
                float* products);
};

// Within this range, a block's sum neither overflows nor underflows before its scale applies.
inline constexpr float kSmallestSafe = 0x1p-96f;
inline constexpr float kLargestSafe = 0x1p96f;
constexpr bool InSafeRange(float magnitude) {
  return !(magnitude > kLargestSafe || (magnitude > 0.0f && magnitude < kSmallestSafe));
}

struct Kernels {
  std::string_view name;
  ConvertKernels convert;
  LayerKernels layer;
  GemmKernels gemm;
};

// What this processor can run, the fastest first. Empty if it lacks even the baseline.
std::span<const Kernels> SupportedKernels();

}  // namespace qmm::cpu
