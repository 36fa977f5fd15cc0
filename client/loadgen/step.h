// One call of a request, and its answer.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "qmm/calls.h"

namespace qmm::loadgen {

struct ResidentWeights {
  std::string name;
  QuantizedTensor content;
};

// A Quantize if it has no weights, a ScaledGemm if it has one, and otherwise a MultiGemm.
struct Step {
  Format format;  // what the input is quantized to
  std::vector<ResidentWeights> weights;
  DType output_dtype = DType::kBF16;
};

struct Answer {
  bool IsAllIn(Placement placement) const {
    if (products.empty()) return quantized.codes.placement() == placement;
    return std::ranges::all_of(
        products, [&](const Tensor& product) { return product.values.placement() == placement; });
  }

  std::vector<Tensor> products;
  QuantizedTensor quantized;
  CallStats stats;
};

}  // namespace qmm::loadgen
