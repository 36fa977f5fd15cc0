#include "client/loadgen/random_data.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/formats/codec.h"

namespace qmm::loadgen {
namespace {

constexpr int kTableBits = 12;

// `count` elements, each `encode` of a normal number.
template <typename Encode>
Bytes Draw(int64_t count, Random& random, Encode encode) {
  using Element = decltype(encode(0.0f));
  std::normal_distribution<float> normal;
  std::array<Element, 1 << kTableBits> table;
  for (size_t i = 0; i < table.size(); i += 2) {
    // Opposite pairs leave the table no mean for a long sum to amplify.
    const float x = normal(random);
    table[i] = encode(x);
    table[i + 1] = encode(-x);
  }

  Bytes bytes = Bytes::Allocate(count * sizeof(Element));
  uint64_t state = random();
  for (Element& element : bytes.as<Element>()) {
    state = state * 6364136223846793005 + 1442695040888963407;  // Knuth's MMIX generator
    element = table[state >> (64 - kTableBits)];
  }
  return bytes;
}

}  // namespace

Tensor RandomActivations(DType dtype, int64_t rows, int64_t cols, Random& random) {
  const int64_t count = rows * cols;
  if (dtype == DType::kF32) {
    return {dtype, {rows, cols}, Draw(count, random, [](float x) { return x; })};
  }
  return {dtype, {rows, cols}, Draw(count, random, dtype == DType::kF16 ? EncodeF16 : EncodeBF16)};
}

QuantizedTensor RandomWeights(Format format, int64_t rows, int64_t cols, Random& random) {
  const float deviation = IsFp4(format) ? 2.0f : 100.0f;
  const auto next_code = [&](float x) -> uint8_t {
    const float code = x * deviation;
    if (!IsFp4(format)) return EncodeE4M3(code);
    const float neighbour = code * std::remainder(1000 * Abs(x), 3.4f);  // of either sign
    return EncodeE2M1(code) | EncodeE2M1(neighbour) << 4;
  };
  QuantizedTensor weights = {
      format, {rows, cols}, Draw(CodeBytes(format, rows, cols), random, next_code)};

  const float typical = 1 / (deviation * std::sqrt(static_cast<float>(cols)));
  const auto spread = [](float x) { return std::exp2(x / 4); };
  const int64_t scales = ScaleRows(format, rows) * ScaleCols(format, cols);
  if (HasFloatScales(format)) {
    weights.scales = Draw(scales, random, [&](float x) { return typical * spread(x); });
  } else if (IsMx(format)) {
    weights.scales = Draw(scales, random, [&](float x) -> uint8_t {
      return kE8M0One + std::lround(std::log2(typical * spread(x)) - 0.1f);
    });
  } else {
    weights.global_scale = typical / 64;
    weights.scales = Draw(scales, random, [&](float x) { return EncodeE4M3(64 * spread(x)); });
  }
  return weights;
}

QuantizedTensor Negated(const QuantizedTensor& weights) {
  const uint8_t signs = IsFp4(weights.format) ? 0x88 : 0x80;
  QuantizedTensor negated = weights;
  negated.codes = Bytes::Allocate(weights.codes.size());
  std::ranges::transform(weights.codes.as<uint8_t>(), negated.codes.as<uint8_t>().begin(),
                         [signs](uint8_t code) -> uint8_t { return code ^ signs; });
  return negated;
}

Matrix MatrixOf(const Tensor& tensor) {
  return {.dtype = tensor.dtype,
          .rows = tensor.shape[0],
          .cols = tensor.shape[1],
          .values = {tensor.values.data()}};
}

Matrix MatrixOf(const QuantizedTensor& tensor) {
  return {.format = tensor.format,
          .rows = tensor.shape[0],
          .cols = tensor.shape[1],
          .values = {tensor.codes.data()},
          .scales = {tensor.scales.data()},
          .global_scale = tensor.global_scale.value_or(1.0f)};
}

}  // namespace qmm::loadgen
