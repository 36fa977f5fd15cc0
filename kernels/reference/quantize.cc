#include "kernels/reference/quantize.h"

#include <cstring>
#include <vector>

#include "kernels/formats/codec.h"
#include "kernels/formats/philox.h"
#include "kernels/formats/scale.h"

namespace qmm::reference {
namespace {

struct Block {
  float amax = 0.0f;
  bool has_non_finite = false;
};

template <typename Visit>
void ForEachElement(const Matrix& matrix, Visit visit) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col) visit(row, col);
  }
}

void WriteScales(const std::vector<Block>& blocks, const QuantizeOptions& options,
                 HostMatrix& result) {
  const Format format = options.format;
  for (size_t i = 0; i < blocks.size(); ++i) {
    const float amax = blocks[i].amax;
    if (HasFloatScales(format)) {
      const float scale =
          options.static_scale.value_or(Fp8Scale(amax, options.amax_limit.value_or(kNoAmaxLimit)));
      std::memcpy(&result.scales[i * sizeof scale], &scale, sizeof scale);
    } else if (blocks[i].has_non_finite) {
      result.scales[i] = NanScale(format);
    } else if (IsMx(format)) {
      result.scales[i] =
          MxBlockScale(format, amax, options.mx_scale_rule.value_or(MxScaleRule::kFloor));
    } else {
      result.scales[i] = NvFp4BlockScale(amax, result.global_scale);
    }
  }
}

uint8_t Encode(float scaled, int64_t index, const QuantizeOptions& options) {
  const bool fp4 = IsFp4(options.format);
  if (!options.stochastic_seed) return fp4 ? EncodeE2M1(scaled) : EncodeE4M3(scaled);
  const uint32_t word = Philox(*options.stochastic_seed, index / 4).word[index % 4];
  return fp4 ? EncodeE2M1(scaled, word) : EncodeE4M3(scaled, word);
}

}  // namespace

HostMatrix Quantize(const Matrix& dense, const QuantizeOptions& options, QuantizeStats* stats) {
  const Format format = options.format;
  HostMatrix result = HostMatrix::Quantized(format, dense.rows, dense.cols);
  Matrix out = result.view();

  QuantizeStats seen;
  std::vector<Block> blocks(result.scales.size() / SizeOfScale(format));
  ForEachElement(dense, [&](int64_t row, int64_t col) {
    const float x = GetElement(dense, row, col);
    Block& block = blocks[ScaleIndex(out, row, col)];
    if (IsFinite(x)) {
      block.amax = Max(block.amax, Abs(x));
      seen.amax = Max(seen.amax, Abs(x));
    } else {
      block.has_non_finite = true;
      ++seen.non_finite_count;
    }
  });
  if (IsNvFp4(format)) {
    seen.global_scale = options.static_scale.value_or(
        NvFp4GlobalScale(seen.amax, options.amax_limit.value_or(kNoAmaxLimit)));
  }
  result.global_scale = out.global_scale = seen.global_scale;
  WriteScales(blocks, options, result);

  ForEachElement(dense, [&](int64_t row, int64_t col) {
    const float x = GetElement(dense, row, col);
    const float multiplier = Multiplier(out, row, col);
    if (IsNan(multiplier)) return;  // the codes under a NaN scale stay zero
    SetCode(out, row, col,
            IsFinite(x) ? Encode(x / multiplier, row * dense.cols + col, options) : kE4M3Nan);
  });
  if (stats != nullptr) *stats = seen;
  return result;
}

HostMatrix Dequantize(const Matrix& quantized, DType dtype) {
  HostMatrix result = HostMatrix::Dense(dtype, quantized.rows, quantized.cols);
  const Matrix out = result.view();
  ForEachElement(quantized, [&](int64_t row, int64_t col) {
    const float value = CodeValue(quantized, row, col) * Multiplier(quantized, row, col);
    SetElement(out, row, col, Saturate(value, dtype));
  });
  return result;
}

}  // namespace qmm::reference
