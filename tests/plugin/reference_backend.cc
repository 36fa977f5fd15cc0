// The scalar reference as a back end, for tests of everything above the kernels.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/plugin/export.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/quantize.h"

namespace qmm {
namespace {

using reference::HostMatrix;

HostMatrix Clone(const Matrix& matrix) {
  const auto* values = static_cast<const uint8_t*>(matrix.values.data);
  const auto* scales = static_cast<const uint8_t*>(matrix.scales.data);
  return {.format = matrix.format,
          .dtype = matrix.dtype,
          .rows = matrix.rows,
          .cols = matrix.cols,
          .values = {values, values + matrix.value_bytes()},
          .scales = {scales, scales + matrix.scale_bytes()},
          .global_scale = matrix.global_scale};
}

void Store(const HostMatrix& result, const Matrix& output) {
  std::ranges::copy(result.values, static_cast<uint8_t*>(output.values.data));
  std::ranges::copy(result.scales, static_cast<uint8_t*>(output.scales.data));
}

struct ReferenceWeights final : Weights {
  int64_t device_bytes() const override {
    return matrix.values.size() + matrix.scales.size() + (bias ? bias->values.size() : 0);
  }

  HostMatrix matrix;
  std::optional<HostMatrix> bias;
};

class ReferenceStream final : public Stream {
 public:
  absl::Status Quantize(std::span<const QuantizeSegment> segments) override {
    for (const auto& [input, options, output, stats] : segments) {
      const HostMatrix codes = reference::Quantize(input, options, stats);
      Store(output.dense() ? reference::Dequantize(codes.view(), output.dtype) : codes, output);
    }
    return absl::OkStatus();
  }

  absl::Status Dequantize(const Matrix& input, const Matrix& output) override {
    Store(reference::Dequantize(input, output.dtype), output);
    return absl::OkStatus();
  }

  absl::Status Gemm(const GemmBatch& batch) override {
    const auto& weights = *static_cast<const ReferenceWeights*>(batch.weights);
    for (const auto& [given, quantize, given_bias, output] : batch.segments) {
      const HostMatrix a = given.dense() && quantize.format != Format::kDense
                               ? reference::Quantize(given, quantize)
                               : Clone(given);
      const std::optional<Matrix> bias = weights.bias ? weights.bias->view() : given_bias;
      const auto products =
          reference::Gemm(a.view(), weights.matrix.view(), bias ? &*bias : nullptr);
      for (int64_t i = 0; i < std::ssize(products); ++i) {
        reference::SetElement(output, i / output.cols, i % output.cols,
                              static_cast<float>(products[i].value));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Copy(Buffer to, Buffer from, int64_t bytes) override {
    if (bytes > 0) std::memcpy(to.data, from.data, bytes);
    return absl::OkStatus();
  }

  absl::Status Synchronize() override { return absl::OkStatus(); }

  absl::StatusOr<std::unique_ptr<Weights>> PackWeights(const WeightsSource& source) override {
    auto weights = std::make_unique<ReferenceWeights>();
    weights->matrix = Clone(source.matrix);
    if (source.bias) weights->bias = Clone(*source.bias);
    return weights;
  }
};

class ReferenceBackend final : public Backend {
 public:
  const BackendInfo& info() const override { return info_; }

  // It has no device to ask, so it offers a nominal amount.
  absl::StatusOr<int64_t> FreeBytes() override { return int64_t{4} << 30; }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    return std::make_unique<ReferenceStream>();
  }

  absl::StatusOr<Buffer> Allocate(Memory memory, int64_t bytes) override {
    if (memory == Memory::kDevice) return absl::UnimplementedError("there is no device memory");
    Buffer buffer = {.memory = memory};
    if (posix_memalign(&buffer.data, 256, bytes) == 0) return buffer;
    return absl::ResourceExhaustedError("out of host memory");
  }

  void Free(Buffer buffer) override { std::free(buffer.data); }

 private:
  const BackendInfo info_ = {.device = "the scalar reference",
                             .streams = 2,
                             .formats = {kFormats.begin(), kFormats.end()},
                             .pairs = {kFormatPairs.begin(), kFormatPairs.end()}};
};

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const PluginArgs& /*args*/) {
  return std::make_unique<ReferenceBackend>();
}

}  // namespace
}  // namespace qmm

QMM_EXPORT_BACKEND("reference", qmm::CreateBackend)
