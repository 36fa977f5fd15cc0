// Random operands, drawn from tables so that a model's worth takes a moment.
#pragma once

#include <cstdint>
#include <random>

#include "kernels/formats/matrix.h"
#include "qmm/tensor.h"

namespace qmm::loadgen {

using Random = std::mt19937_64;

// Normal, with a deviation of 1.
Tensor RandomActivations(DType dtype, int64_t rows, int64_t cols, Random& random);

// Scaled so that a product is about as large as its input, which keeps a long chain finite.
QuantizedTensor RandomWeights(Format format, int64_t rows, int64_t cols, Random& random);

QuantizedTensor Negated(const QuantizedTensor& weights);

// Views for the reference, of tensors of rank 2 in host memory.
Matrix MatrixOf(const Tensor& tensor);
Matrix MatrixOf(const QuantizedTensor& tensor);

}  // namespace qmm::loadgen
