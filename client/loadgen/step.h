// One call of a request, and its answer.
#pragma once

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
  std::vector<Tensor> products;
  QuantizedTensor quantized;
  CallStats stats;
};

}  // namespace qmm::loadgen
