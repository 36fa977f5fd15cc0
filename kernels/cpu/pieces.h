// Reads a matrix in the wire layout a piece at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/kernels.h"
#include "kernels/formats/matrix.h"

namespace qmm::cpu {

// About as many elements as are worth handing to another thread.
inline constexpr int64_t kTaskElements = 32 * kPiece;

inline int64_t RowsPerTask(int64_t cols) { return CeilDiv(kTaskElements, cols); }

// The length of the piece that starts at `col`, which is a multiple of kPiece.
inline int PieceLength(const Matrix& matrix, int64_t col) {
  return std::min<int64_t>(kPiece, matrix.cols - col);
}

// Where an element or its code is, and where its block's scale is.
uint8_t* ValueAddress(const Matrix& matrix, int64_t row, int64_t col);
uint8_t* ScaleAddress(const Matrix& matrix, int64_t row, int64_t col);

// The float32 scale of an element, in a format that HasFloatScales.
float FloatScale(const Matrix& matrix, int64_t row, int64_t col);

// How many scales a piece has, and how its elements find theirs among `values`.
int ScalesInPiece(Format format, int length);
Multipliers MultipliersOf(Format format, const Piece<float>& values);

// Whether a matrix in `format` has the same bytes and blocks as its rows joined into one, which
// makes for whole pieces however short the rows are.
bool RowsCanJoin(Format format, int64_t cols);
Matrix JoinRows(Matrix matrix);

enum class Scales { kAll, kOneByteOnly };

// Writes the values of a quantized matrix's piece to `x`.
void DecodePiece(const ConvertKernels& kernels, const Matrix& matrix, int64_t row, int64_t col,
                 Scales scales, Piece<float>& x);

}  // namespace qmm::cpu
