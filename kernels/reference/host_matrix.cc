#include "kernels/reference/host_matrix.h"

#include <cstring>

#include "kernels/formats/codec.h"
#include "kernels/formats/scale.h"

namespace qmm::reference {
namespace {

template <typename T>
T Load(const Buffer& buffer, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const uint8_t*>(buffer.data) + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Store(const Buffer& buffer, int64_t index, T value) {
  std::memcpy(static_cast<uint8_t*>(buffer.data) + index * sizeof(T), &value, sizeof(T));
}

HostMatrix WithStorage(HostMatrix matrix) {
  const Matrix shape = matrix.view();
  matrix.values.resize(shape.value_bytes());
  matrix.scales.resize(shape.scale_bytes());
  return matrix;
}

}  // namespace

HostMatrix HostMatrix::Dense(DType dtype, int64_t rows, int64_t cols) {
  return WithStorage({.dtype = dtype, .rows = rows, .cols = cols});
}

HostMatrix HostMatrix::Quantized(Format format, int64_t rows, int64_t cols) {
  return WithStorage({.format = format, .rows = rows, .cols = cols});
}

HostMatrix HostMatrix::FromFloats(DType dtype, int64_t rows, int64_t cols,
                                  std::span<const float> x) {
  HostMatrix matrix = Dense(dtype, rows, cols);
  const Matrix view = matrix.view();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) SetElement(view, row, col, x[row * cols + col]);
  }
  return matrix;
}

Matrix HostMatrix::view() const {
  return {.format = format,
          .dtype = dtype,
          .rows = rows,
          .cols = cols,
          .values = {const_cast<uint8_t*>(values.data())},
          .scales = {const_cast<uint8_t*>(scales.data())},
          .global_scale = global_scale};
}

float GetElement(const Matrix& dense, int64_t row, int64_t col) {
  const int64_t index = row * dense.cols + col;
  if (dense.dtype == DType::kF32) return Load<float>(dense.values, index);
  const auto bits = Load<uint16_t>(dense.values, index);
  return dense.dtype == DType::kF16 ? DecodeF16(bits) : DecodeBF16(bits);
}

void SetElement(const Matrix& dense, int64_t row, int64_t col, float value) {
  const int64_t index = row * dense.cols + col;
  if (dense.dtype == DType::kF32) return Store(dense.values, index, value);
  Store(dense.values, index, dense.dtype == DType::kF16 ? EncodeF16(value) : EncodeBF16(value));
}

uint8_t GetCode(const Matrix& quantized, int64_t row, int64_t col) {
  const int64_t start = row * quantized.row_bytes();
  if (!IsFp4(quantized.format)) return Load<uint8_t>(quantized.values, start + col);
  return Load<uint8_t>(quantized.values, start + col / 2) >> (col % 2 * 4) & 0xF;
}

void SetCode(const Matrix& quantized, int64_t row, int64_t col, uint8_t code) {
  const int64_t start = row * quantized.row_bytes();
  if (!IsFp4(quantized.format)) return Store(quantized.values, start + col, code);
  const int shift = col % 2 * 4;
  const int neighbour = Load<uint8_t>(quantized.values, start + col / 2) & (0xF0 >> shift);
  Store<uint8_t>(quantized.values, start + col / 2, neighbour | code << shift);
}

int64_t ScaleIndex(const Matrix& quantized, int64_t row, int64_t col) {
  const auto block = [](int64_t at, int extent) { return extent == kWholeAxis ? 0 : at / extent; };
  const Format format = quantized.format;
  return block(row, BlockRows(format)) * ScaleCols(format, quantized.cols) +
         block(col, BlockCols(format));
}

float CodeValue(const Matrix& quantized, int64_t row, int64_t col) {
  const uint8_t code = GetCode(quantized, row, col);
  return IsFp4(quantized.format) ? DecodeE2M1(code) : DecodeE4M3(code);
}

float Multiplier(const Matrix& quantized, int64_t row, int64_t col) {
  const int64_t index = ScaleIndex(quantized, row, col);
  if (HasFloatScales(quantized.format)) return Load<float>(quantized.scales, index);
  const float scale = DecodeScale(quantized.format, Load<uint8_t>(quantized.scales, index));
  return IsNvFp4(quantized.format) ? scale * quantized.global_scale : scale;
}

}  // namespace qmm::reference
