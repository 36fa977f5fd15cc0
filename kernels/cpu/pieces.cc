#include "kernels/cpu/pieces.h"

#include <bit>
#include <cstring>

namespace qmm::cpu {

uint8_t* ValueAddress(const Matrix& matrix, int64_t row, int64_t col) {
  const int64_t offset =
      matrix.dense() ? col * SizeOf(matrix.dtype) : (IsFp4(matrix.format) ? col / 2 : col);
  return static_cast<uint8_t*>(matrix.values.data) + row * matrix.row_bytes() + offset;
}

uint8_t* ScaleAddress(const Matrix& matrix, int64_t row, int64_t col) {
  const auto block = [](int64_t at, unsigned extent) {
    return extent == kWholeAxis ? 0 : at >> std::countr_zero(extent);
  };
  const Format format = matrix.format;
  const int64_t index = block(row, BlockRows(format)) * ScaleCols(format, matrix.cols) +
                        block(col, BlockCols(format));
  return static_cast<uint8_t*>(matrix.scales.data) + index * SizeOfScale(format);
}

float FloatScale(const Matrix& matrix, int64_t row, int64_t col) {
  float scale;
  std::memcpy(&scale, ScaleAddress(matrix, row, col), sizeof scale);
  return scale;
}

int ScalesInPiece(Format format, int length) { return ScaleCols(format, length); }

Multipliers MultipliersOf(Format format, const Piece<float>& values) {
  const unsigned block = BlockCols(format);
  return {values.data(), block == kWholeAxis ? kOneBlock : std::countr_zero(block)};
}

bool RowsCanJoin(Format format, int64_t cols) {
  if (BlockCols(format) == kWholeAxis) return BlockRows(format) == kWholeAxis;
  return BlockRows(format) == 1 && cols % BlockCols(format) == 0;
}

Matrix JoinRows(Matrix matrix) {
  matrix.cols *= matrix.rows;
  matrix.rows = 1;
  return matrix;
}

void DecodePiece(const ConvertKernels& kernels, const Matrix& matrix, int64_t row, int64_t col,
                 Scales scales, Piece<float>& x) {
  const Format format = matrix.format;
  const int length = PieceLength(matrix, col);
  const int blocks = ScalesInPiece(format, length);
  Piece<uint8_t> bytes;
  Piece<float> multipliers;
  if (!HasFloatScales(format)) {
    std::memcpy(bytes.data(), ScaleAddress(matrix, row, col), blocks);
    kernels.decode_scales(format, scales == Scales::kAll ? matrix.global_scale : 1.0f, bytes,
                          blocks, multipliers);
  } else if (scales == Scales::kAll) {
    std::memcpy(multipliers.data(), ScaleAddress(matrix, row, col), blocks * sizeof(float));
  } else {
    std::fill_n(multipliers.begin(), blocks, 1.0f);
  }
  std::memcpy(bytes.data(), ValueAddress(matrix, row, col), CodeRowBytes(format, length));
  kernels.decode(format, bytes, length, MultipliersOf(format, multipliers), x);
}

}  // namespace qmm::cpu
