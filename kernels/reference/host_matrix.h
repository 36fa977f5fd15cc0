// A matrix that owns its bytes, and element access to any matrix in host memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/formats/matrix.h"

namespace qmm::reference {

struct HostMatrix {
  // Both are filled with zero bytes.
  static HostMatrix Dense(DType dtype, int64_t rows, int64_t cols);
  static HostMatrix Quantized(Format format, int64_t rows, int64_t cols);
  // Rounds rows * cols values to `dtype`.
  static HostMatrix FromFloats(DType dtype, int64_t rows, int64_t cols, std::span<const float> x);

  // Valid while the vectors are; write through it only if this matrix is not const.
  Matrix view() const;

  Format format = Format::kDense;
  DType dtype = DType::kBF16;
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<uint8_t> values;
  std::vector<uint8_t> scales;
  float global_scale = 1.0f;
};

float GetElement(const Matrix& dense, int64_t row, int64_t col);
void SetElement(const Matrix& dense, int64_t row, int64_t col, float value);

uint8_t GetCode(const Matrix& quantized, int64_t row, int64_t col);
void SetCode(const Matrix& quantized, int64_t row, int64_t col, uint8_t code);

// The position in `scales` of the block that holds an element.
int64_t ScaleIndex(const Matrix& quantized, int64_t row, int64_t col);

// An element's code as a number, and what multiplies it: the block's scale times any global scale.
float CodeValue(const Matrix& quantized, int64_t row, int64_t col);
float Multiplier(const Matrix& quantized, int64_t row, int64_t col);

}  // namespace qmm::reference
