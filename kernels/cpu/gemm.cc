#include "kernels/cpu/gemm.h"

#include "kernels/cpu/pieces.h"
#include "kernels/cpu/tiling.h"
#include "kernels/cpu/wide_range.h"

namespace qmm::cpu {
namespace {

bool NeedsQuantizing(const GemmSegment& segment) { return segment.a.format != segment.a_format(); }

Matrix QuantizedShape(const GemmSegment& segment) {
  return {.format = segment.a_format(), .rows = segment.a.rows, .cols = segment.a.cols};
}

}  // namespace

void GemmRunner::Run(const GemmBatch& batch) {
  if (!batch.same_activations || !activations_complete_) QuantizeActivations(batch.segments);
  const auto& weights = static_cast<const PackedWeights&>(*batch.weights);
  const size_t wave_rows = RowsPerWave(weights.k());
  wave_.clear();
  for (size_t segment = 0; segment < batch.segments.size(); ++segment) {
    for (int64_t index = 0; index < batch.segments[segment].a.rows; ++index) {
      if (wave_.size() == wave_rows) RunWave(weights, batch.segments);
      wave_.push_back({segment, index});
    }
  }
  RunWave(weights, batch.segments);
}

void GemmRunner::QuantizeActivations(std::span<const GemmSegment> segments) {
  activations_complete_ = false;
  int64_t bytes = 0;
  for (const GemmSegment& segment : segments) {
    const Matrix shape = QuantizedShape(segment);
    if (NeedsQuantizing(segment)) bytes += shape.value_bytes() + shape.scale_bytes();
  }
  quantized_.Reserve(bytes);
  stats_.assign(segments.size(), {});
  activations_.clear();
  to_quantize_.clear();

  auto* free = quantized_.as<uint8_t>();
  for (size_t i = 0; i < segments.size(); ++i) {
    Matrix& a = activations_.emplace_back(segments[i].a);
    if (!NeedsQuantizing(segments[i])) continue;
    a = QuantizedShape(segments[i]);
    a.values.data = free;
    a.scales.data = free + a.value_bytes();
    free += a.value_bytes() + a.scale_bytes();
    to_quantize_.push_back({segments[i].a, segments[i].quantize, a, &stats_[i]});
  }
  quantizer_.Run(to_quantize_);
  for (size_t i = 0; i < segments.size(); ++i) {
    if (NeedsQuantizing(segments[i])) activations_[i].global_scale = stats_[i].global_scale;
  }
  activations_complete_ = true;
}

void GemmRunner::RunWave(const PackedWeights& weights, std::span<const GemmSegment> segments) {
  const int64_t rows = wave_.size();
  const Group group = {&weights, 0, rows};
  product_.Assign({&group, 1}, 1, weights.k());
  multiplier_.Reserve();
  const auto store = [&](int64_t row) {
    const auto [segment, index] = wave_[row];
    const auto& [a, quantize, bias, output] = segments[segment];
    operands_.Store(row, activations_[segment], index);
    product_.outputs()[row] = {ValueAddress(output, index, 0), output.dtype,
                               bias ? &*bias : nullptr};
  };
  const auto multiply = [&](int64_t task, int thread) { product_.RunTask(task, thread, store); };
  const auto leave = [this](int thread) { product_.Report(thread); };
  pool_.ParallelFor({{product_.tasks().size(), multiply, product_.tasks().memory_bound(), leave}});

  for (int64_t row = 0; row < rows; ++row) {
    if (operands_.in_safe_range(row)) continue;
    GemmSegment segment = segments[wave_[row].segment];
    segment.a = activations_[wave_[row].segment];
    MultiplyInFloat64(kernels_, pool_, weights, segment, wave_[row].index);
  }
  wave_.clear();
}

}  // namespace qmm::cpu
