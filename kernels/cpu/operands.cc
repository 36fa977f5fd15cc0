#include "kernels/cpu/operands.h"

#include <algorithm>
#include <atomic>

#include "kernels/cpu/pieces.h"
#include "kernels/formats/codec.h"

namespace qmm::cpu {

void Operands::Reset(int64_t rows, const PackedWeights& weights) {
  static std::atomic<uint64_t> resets = 0;
  generation_ = ++resets;
  chunks_ = weights.chunks();
  encoding_ = &weights.kernels();
  rows_.resize(rows);
  words_.Reserve(rows * chunks_ * row_words() * sizeof(float));
  block_scales_.Reserve(rows * chunks_ * sizeof(float));
}

void Operands::Store(int64_t row, const Matrix& a, int64_t index) {
  bool safe = true;
  bool finite = true;

  Piece<float> x;
  for (int64_t col = 0; col < a.cols; col += kPiece) {
    const int length = PieceLength(a, col);
    const int padded = RoundUp(length, kDepthStep);
    if (a.dense()) {
      const uint8_t* from = ValueAddress(a, index, col);
      finite &= kernels_.convert.widen(a.dtype, from, length, x) < kF32InfinityBits;
    } else {
      DecodePiece(kernels_.convert, a, index, col, Scales::kOneByteOnly, x);
      std::fill(x.begin() + length, x.begin() + padded, 0.0f);
    }
    safe &= encoding_->store_operands(x, padded, encoding_->gain, rows() * row_words(),
                                      words(col / kChunk, row));
  }

  for (int64_t col = 0; col < a.cols; col += kChunk) {
    const float scale = a.format == Format::kFp8_1x128 ? FloatScale(a, index, col) : 1.0f;
    *block_scales(col / kChunk, row) = scale;
    safe &= InSafeRange(Abs(scale));
  }

  // A non-finite row has a non-finite output however it is multiplied.
  rows_[row] = {.scale = IsNvFp4(a.format) ? a.global_scale : 1.0f,
                .in_safe_range = safe || !finite};
  if (!a.dense() && BlockCols(a.format) == kWholeAxis) rows_[row].scale = FloatScale(a, index, 0);
}

}  // namespace qmm::cpu
