// The inner loops of the CPU back end, as one table of functions per SIMD target. They work on a
// piece that fits the first-level cache; the code that calls them knows nothing of vectors.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/cpu/layout.h"
#include "qmm/format.h"

namespace qmm::cpu {

inline constexpr int kCacheLine = 64;

// The most elements that a conversion takes at once.
inline constexpr int kPiece = 1024;

// Working storage for a piece. Conversions may read and write one beyond `count`, to its end.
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

struct EncodingKernels {
  // What activations are multiplied by, to make up for a decoder whose results are too small.
  float gain;
  // Places a strip's codes for a chunk, given as a row of wire bytes for each column.
  void (*pack)(const uint8_t (*columns)[kChunk], int depth, uint8_t* codes);
  void (*decode)(const uint8_t* chunk, int depth, Panel& panel);
  // Indexed by rows - 1. Both give the same bits; the first decodes in registers.
  std::array<void (*)(const uint8_t* chunk, const Tile& tile), kMaxTileRows> multiply_packed;
  std::array<void (*)(const Panel& panel, const Tile& tile), kMaxTileRows> multiply_panel;
};

// What the tiling needs to know of a target.
struct KernelShape {
  int strip_cols;   // four vectors
  int tile_rows;    // the most that multiply_panel takes
  int packed_rows;  // the most that multiply_packed takes
};

struct GemmKernels {
  KernelShape shape;
  int operands_per_word;  // one float32, or two BF16
  std::array<EncodingKernels, kEncodings.size()> encodings;

  // Stores x, rounded to BF16 and times `gain`, with `stride` words from one chunk to the next.
  // Returns whether every value IsTame.
  bool (*store_operands)(const Piece<float>& x, int count, float gain, int64_t stride, float* to);
  // Adds `sums` to `totals` and clears them.
  void (*carry)(float* sums, int count, float* totals);
  // totals = (totals * a_scale) * b_scales + bias, over one row of a strip.
  void (*scale)(float a_scale, const float* b_scales, const float* bias, float* totals);
};

// Within this range, a block's sum neither overflows nor underflows before its scale applies.
inline constexpr float kSmallestTame = 0x1p-96f;
inline constexpr float kLargestTame = 0x1p96f;
constexpr bool IsTame(float magnitude) {
  return !(magnitude > kLargestTame || (magnitude > 0.0f && magnitude < kSmallestTame));
}

struct Kernels {
  std::string_view name;
  ConvertKernels convert;
  GemmKernels gemm;
};

// What this processor can run, the fastest first. Empty if it lacks even the baseline.
std::span<const Kernels> SupportedKernels();

}  // namespace qmm::cpu
