#include "kernels/gpu/layer.h"

#include <algorithm>
#include <initializer_list>

#include "kernels/base/status_macros.h"
#include "kernels/gpu/weights.h"

namespace qmm::gpu {
namespace {

const GemmCall& CallOf(const ExpertMatrix& matrix) {
  return static_cast<const DeviceWeights*>(matrix.weights)->call();
}

}  // namespace

absl::StatusOr<std::unique_ptr<DeviceLayer>> DeviceLayer::Prepare(const LayerSource& source,
                                                                  NativeStream stream,
                                                                  WeightsMemory& memory) {
  auto layer = std::make_unique<DeviceLayer>();
  layer->formula = source.formula;
  layer->routed = source.routed;
  layer->first_expert = source.first_expert;
  layer->experts = static_cast<int>(source.experts.size());

  const auto upload = [&]<typename T>(const std::vector<T>& table) -> absl::StatusOr<const T*> {
    const int64_t bytes = table.size() * sizeof(T);
    QMM_ASSIGN_OR_RETURN(layer->tables.emplace_back(), memory.TakeResident(bytes));
    char* const data = layer->tables.back().get();
    QMM_RETURN_IF_ERROR(runtime::Copy(stream, data, table.data(), bytes));
    QMM_RETURN_IF_ERROR(runtime::Synchronize(stream));
    return reinterpret_cast<const T*>(data);
  };
  using Parts = std::initializer_list<ExpertMatrix Expert::*>;
  const auto prepare = [&](FormatPair pair, Parts parts) -> absl::StatusOr<LayerProduct> {
    const ExpertMatrix& first = source.experts.front().*(*parts.begin());
    LayerProduct product = {.shape = CallOf(first).shape,
                            .matrices = static_cast<int>(parts.size()),
                            .scheme = first.activations};
    product.shape.pair = pair;
    std::vector<PackedWeights> weights;
    std::vector<float> static_scales;
    for (const Expert& expert : source.experts) {
      for (const auto part : parts) {
        weights.push_back(CallOf(expert.*part).weights);
        product.shape.has_fold_scales &= CallOf(expert.*part).shape.has_fold_scales;
      }
      const QuantizeOptions& scheme = (expert.*(*parts.begin())).activations;
      static_scales.push_back(scheme.static_scale.value_or(0.0f));
      // Any amax limit is that of the experts whose scales are dynamic.
      if (!scheme.static_scale) product.scheme = scheme;
    }
    std::copy_n(weights.begin(), parts.size(), product.first_expert);
    QMM_ASSIGN_OR_RETURN(product.weights, upload(weights));
    if (std::ranges::min(static_scales) != std::ranges::max(static_scales)) {
      QMM_ASSIGN_OR_RETURN(product.static_scales, upload(static_scales));
    }
    return product;
  };
  QMM_ASSIGN_OR_RETURN(layer->up, source.formula.gate_packing == GatePacking::kSeparate
                                      ? prepare(source.up_pair, {&Expert::gate, &Expert::up})
                                      : prepare(source.up_pair, {&Expert::up}));
  QMM_ASSIGN_OR_RETURN(layer->down, prepare(source.down_pair, {&Expert::down}));
  return layer;
}

}  // namespace qmm::gpu
