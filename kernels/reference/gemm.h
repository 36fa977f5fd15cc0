// ScaledGemm in float64, and the bounds that a back end's float32 answer is held to.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/formats/matrix.h"

namespace qmm::reference {

// Of the F32 output on random data: each element's error over its `magnitude`, and the relative
// norm of the whole matrix's error.
struct ErrorBounds {
  double element;
  double norm;
};
inline constexpr ErrorBounds kCpuBounds = {0x1p-16, 1e-5};
inline constexpr ErrorBounds kMatrixCoreBounds = {0x1p-8, 3e-3};
// What matrix cores keep to on any data, for K up to 65536.
inline constexpr double kMatrixCoreWorstElement = 0x1p-5;

struct Product {
  double value;
  double magnitude;  // the sum of the terms' magnitudes, which error is measured against
};

// The values that a row of an operand stands for. A dense one is rounded to BF16.
std::vector<double> OperandRow(const Matrix& operand, int64_t row);

Product Dot(std::span<const double> a, std::span<const double> b, double bias);

// a[M, K] * b[N, K]^T + bias[1, N], row-major. `bias` is dense, or null.
std::vector<Product> Gemm(const Matrix& a, const Matrix& b, const Matrix* bias = nullptr);

}  // namespace qmm::reference
