// How weights lie in device memory: in the order in which a warp's lanes hold them for mma.sync.
//
// A panel is 32 rows, which one warp multiplies, and a step is 64 columns. The codes, and after
// them the block scales, lie by panel and then by step, so a warp reads two streams of adjacent
// bytes. A panel's step is eight fragments, each the A operand of an m16n8k16 instruction.
#pragma once

#include <cstdint>

#include "kernels/cuda/fp4_bits.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/matrix.h"

namespace qmm::cuda::sm80 {

inline constexpr int kLanes = 32;
inline constexpr int kPanelRows = 32;
inline constexpr int kStepCols = 64;
// What one lane copies or loads at once.
inline constexpr int kChunkBytes = 16;

// The bytes of one step of one panel.
constexpr int StepCodeBytes(Format format) {
  return kPanelRows * kStepCols / (IsFp4(format) ? 2 : 1);
}
constexpr int StepScaleBytes(Format format) {
  if (format == Format::kNvFp4) return 8 * kChunkBytes;
  if (format == Format::kNvFp4_16x16) return 2 * kChunkBytes;
  if (IsMx(format)) return 4 * kChunkBytes;
  return format == Format::kFp8_128x128 ? kChunkBytes : 0;  // one float, padded
}

struct WeightsLayout {
  constexpr WeightsLayout() = default;
  constexpr WeightsLayout(Format format, int64_t n, int64_t k)
      : panels(static_cast<int>(CeilDiv(n, kPanelRows))),
        steps(static_cast<int>(CeilDiv(k, kStepCols))),
        step_scale_bytes(StepScaleBytes(format)),
        scale_lane_shift(format == Format::kNvFp4_16x16 ? 4 : 2),
        scales_offset(StepIndex(panels, 0) * StepCodeBytes(format)),
        bytes(scales_offset + StepIndex(panels, 0) * step_scale_bytes) {}

  constexpr int64_t StepIndex(int panel, int step) const { return int64_t{panel} * steps + step; }

  int panels = 0;
  int steps = 0;
  int step_scale_bytes = 0;
  // A step's byte scales are a few sets of [block][row of four]. A lane reads set number
  // `lane >> scale_lane_shift`.
  int scale_lane_shift = 0;
  int64_t scales_offset = 0;
  int64_t bytes = 0;
};

// Fragment f has the 16 columns from 16 * (f / 2), and half f % 2 of the panel's rows. The rows are
// dealt so that a lane ends with the sums of four adjacent ones, which are adjacent in the output.
// These give the row and the first of the two columns that a lane has in register `reg`.
constexpr int FragmentRow(int lane, int fragment, int reg) {
  return lane / 4 * 4 + fragment % 2 * 2 + reg % 2;
}
constexpr int FragmentCol(int lane, int fragment, int reg) {
  return fragment / 2 * 16 + reg / 2 * 8 + lane % 4 * 2;
}

// An FP8 word holds the codes of two of a fragment's registers, with one code of each in either
// 16-bit half. Unpacking brings a code to a BF16's sign and bits 10 to 4, which makes a BF16 worth
// the code's value times 2^-120.
constexpr uint32_t PackFp8Half(uint32_t code, int reg) {
  if (reg % 2 == 0) return (code & 0x80) << 8 | (code & 0x7F) << 4;
  return (code & 0x80) << 4 | (code & 0x70) << 8 | (code & 0x0F);
}

constexpr uint32_t UnpackFp8Pair(uint32_t word, int reg) {
  if (reg % 2 == 0) return word & 0x87F087F0;
  return (word << 4 & 0x80F080F0) | (word >> 4 & 0x07000700);
}

// A lane's words hold its registers in order, fragment by fragment. In memory, chunk c of every
// lane comes before chunk c + 1 of any.
constexpr int RegistersPerWord(Format format) { return IsFp4(format) ? 4 : 2; }

namespace internal {

// Both are zero outside the matrix.
constexpr uint8_t ScaleAt(const Matrix& source, int64_t row, int64_t col, int byte = 0) {
  if (row >= source.rows || col >= source.cols) return 0;
  const Format format = source.format;
  const int64_t index =
      row / BlockRows(format) * ScaleCols(format, source.cols) + col / BlockCols(format);
  return static_cast<const uint8_t*>(source.scales.data)[index * SizeOfScale(format) + byte];
}

constexpr uint32_t CodeAt(const Matrix& source, int64_t row, int64_t col) {
  if (row >= source.rows || col >= source.cols) return 0;
  const uint8_t* codes = static_cast<const uint8_t*>(source.values.data) + row * source.row_bytes();
  return IsFp4(source.format) ? codes[col / 2] >> col % 2 * 4 & 0xF : codes[col];
}

// Word `index` of the codes of the step whose corner is at `top` and `left`.
constexpr uint32_t CodeWord(const Matrix& source, int64_t top, int64_t left, int index) {
  const int lane = index / 4 % kLanes;
  const int count = RegistersPerWord(source.format);
  const int first = (index / (4 * kLanes) * 4 + index % 4) * count;
  uint32_t word = 0;
  for (int i = first; i < first + count; ++i) {
    const int64_t row = top + FragmentRow(lane, i / 4, i % 4);
    const int64_t col = left + FragmentCol(lane, i / 4, i % 4);
    if (IsNvFp4(source.format) && DecodeE4M3(ScaleAt(source, row, col)) == 0.0f) continue;
    for (int half = 0; half < 2; ++half) {
      const uint32_t code = CodeAt(source, row, col + half);
      word |= (count == 4 ? PackFp4Half(code, i % 4) : PackFp8Half(code, i % 4)) << 16 * half;
    }
  }
  return word;
}

// Likewise, of the scales.
constexpr uint32_t ScaleWord(const Matrix& source, const WeightsLayout& layout, int64_t top,
                             int64_t left, int index) {
  uint32_t word = 0;
  if (source.format == Format::kFp8_128x128) {
    for (int i = 0; i < 4; ++i) word |= uint32_t{ScaleAt(source, top, left, i)} << 8 * i;
    return word;
  }
  const int blocks = kStepCols / BlockCols(source.format);
  const int64_t row = top + FragmentRow(index / blocks << layout.scale_lane_shift, 0, 0);
  const int64_t col = left + int64_t{index % blocks} * BlockCols(source.format);
  for (int i = 0; i < 4; ++i) {
    const uint8_t scale = ScaleAt(source, row + i, col);
    word |= uint32_t{IsNvFp4(source.format) ? PackNvFp4Scale(scale) : scale} << 8 * i;
  }
  return word;
}

}  // namespace internal

// Word `index` of the packed form of `source`, which is in the wire's layout.
constexpr uint32_t PackedWord(const Matrix& source, const WeightsLayout& layout, int64_t index) {
  const bool is_scale = index >= layout.scales_offset / 4;
  if (is_scale) index -= layout.scales_offset / 4;
  const int step_words = (is_scale ? layout.step_scale_bytes : StepCodeBytes(source.format)) / 4;
  const int64_t step = index / step_words;
  const int64_t top = step / layout.steps * kPanelRows;
  const int64_t left = step % layout.steps * kStepCols;
  const int word = static_cast<int>(index % step_words);
  return is_scale ? internal::ScaleWord(source, layout, top, left, word)
                  : internal::CodeWord(source, top, left, word);
}

// Where chunk `chunk` of a row of one step's BF16 activations lies in shared memory, counting
// chunks. The swizzle puts the eight rows of an ldmatrix in different banks.
constexpr int ActivationChunk(int row, int chunk) { return row * 8 + (chunk ^ row % 8); }

// The chunk that a lane names to ldmatrix, so that the four matrices are the B operands of rows 0
// to 7 and of rows 8 to 15, for the 16 columns from 16 * `slice`.
constexpr int LdmatrixChunk(int lane, int slice) {
  return ActivationChunk(lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
}

}  // namespace qmm::cuda::sm80
