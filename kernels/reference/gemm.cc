#include "kernels/reference/gemm.h"

#include <cmath>

#include "kernels/formats/codec.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::reference {

std::vector<double> OperandRow(const Matrix& operand, int64_t row) {
  std::vector<double> values(operand.cols);
  for (int64_t col = 0; col < operand.cols; ++col) {
    values[col] = operand.dense()
                      ? DecodeBF16(EncodeBF16(GetElement(operand, row, col)))
                      : double{CodeValue(operand, row, col)} * Multiplier(operand, row, col);
  }
  return values;
}

Product Dot(std::span<const double> a, std::span<const double> b, double bias) {
  Product sum = {0.0, 0.0};
  for (size_t k = 0; k < a.size(); ++k) {
    sum.value += a[k] * b[k];
    sum.magnitude += std::abs(a[k] * b[k]);
  }
  return {sum.value + bias, sum.magnitude + std::abs(bias)};
}

std::vector<Product> Gemm(const Matrix& a, const Matrix& b, const Matrix* bias) {
  std::vector<std::vector<double>> a_rows(a.rows);
  for (int64_t m = 0; m < a.rows; ++m) a_rows[m] = OperandRow(a, m);
  std::vector<Product> products(a.rows * b.rows);
  for (int64_t n = 0; n < b.rows; ++n) {
    const std::vector<double> b_row = OperandRow(b, n);
    const double offset = bias != nullptr ? GetElement(*bias, 0, n) : 0.0;
    for (int64_t m = 0; m < a.rows; ++m) products[m * b.rows + n] = Dot(a_rows[m], b_row, offset);
  }
  return products;
}

}  // namespace qmm::reference
