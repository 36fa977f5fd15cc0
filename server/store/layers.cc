#include "server/store/layers.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/status_macros.h"
#include "kernels/plugin/served.h"
#include "proto/codec/layer_digest.h"
#include "server/base/errors.h"

namespace qmm::server {
namespace {

template <typename... Parts>
absl::Status Misfit(const ResidentWeights& matrix, const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("layer: ", Quoted(matrix.name), " ", parts...));
}

FormatPair PairOf(const ResidentWeights& matrix) {
  return {matrix.activations.format, matrix.format};
}

// The options as they take effect. A static scale's value is left out unless `with_scale`.
QuantizeOptions Scheme(QuantizeOptions options, bool with_scale) {
  if (options.static_scale && !with_scale) options.static_scale = 1;
  options.mx_scale_rule = options.mx_scale_rule.value_or(MxScaleRule::kFloor);
  return options;
}

absl::Status CheckAlike(const ResidentWeights& matrix, const ResidentWeights& model,
                        bool with_scale) {
  if (matrix.rows != model.rows || matrix.cols != model.cols) {
    return Misfit(matrix, "is [", matrix.rows, ", ", matrix.cols, "], but ", Quoted(model.name),
                  " is [", model.rows, ", ", model.cols, "]");
  }
  if (PairOf(matrix) != PairOf(model)) {
    return Misfit(matrix, "is for ", PairName(PairOf(matrix)), ", but ", Quoted(model.name),
                  " is for ", PairName(PairOf(model)));
  }
  if (Scheme(matrix.activations, with_scale) == Scheme(model.activations, with_scale)) {
    return absl::OkStatus();
  }
  return Misfit(matrix, "stores other options for its activations than ", Quoted(model.name));
}

// Describes the layer, less its experts, from its first expert's matrices.
absl::StatusOr<LayerSource> SourceOf(const LayerSpec& spec, const ResidentWeights& up,
                                     const ResidentWeights& down, const BackendInfo& backend) {
  const GatePacking packing = spec.formula.gate_packing;
  const bool holds_gate = packing == GatePacking::kHalves || packing == GatePacking::kInterleaved;
  if (holds_gate && up.rows % 2 != 0) {
    return Misfit(up, "has ", up.rows, " rows, which do not split into a gate's and its own");
  }
  const int64_t hidden_cols = holds_gate ? up.rows / 2 : up.rows;
  if (down.cols != hidden_cols) {
    return Misfit(down, "has ", down.cols, " columns, but ", Quoted(up.name), " gives ",
                  hidden_cols, " hidden values");
  }
  for (const ResidentWeights* matrix : {&up, &down}) {
    if (matrix->activations.stochastic_seed) {
      return Misfit(*matrix, "rounds its activations stochastically, which a layer cannot");
    }
    QMM_RETURN_IF_ERROR(
        Prefixed("layer: " + Quoted(matrix->name) + ": ", CheckServed(backend, PairOf(*matrix))));
  }
  return LayerSource{.formula = spec.formula,
                     .input_cols = up.cols,
                     .hidden_cols = hidden_cols,
                     .output_cols = down.rows,
                     .up_pair = PairOf(up),
                     .down_pair = PairOf(down),
                     .routed = spec.expert_count > 0,
                     .first_expert = spec.first_expert};
}

std::string DigestOf(const std::vector<WeightStore::Entry>& matrices) {
  LayerDigester digester;
  for (const WeightStore::Entry& matrix : matrices) digester.Add(matrix->digest);
  return digester.Finish();
}

int64_t CountedMatrices(const ResidentLayer& layer) {
  return std::max(layer.matrix_count(), LayerCache::kLeastMatrices);
}

}  // namespace

bool LayerSpec::operator<(const LayerSpec& other) const {
  const auto fields = [](const LayerSpec& spec) {
    const auto& [activation, packing, alpha, limit, up_offset, weight_inputs] = spec.formula;
    return std::tie(spec.up, spec.down, spec.gate, spec.first_expert, spec.expert_count, activation,
                    packing, alpha, limit, up_offset, weight_inputs);
  };
  return fields(*this) < fields(other);
}

absl::StatusOr<std::unique_ptr<ResidentLayer>> ResidentLayer::Resolve(const LayerSpec& spec,
                                                                      WeightStore& weights,
                                                                      const BackendInfo& backend) {
  std::unique_ptr<ResidentLayer> layer(new ResidentLayer);
  const ResidentWeights* first_up = nullptr;
  const ResidentWeights* first_down = nullptr;
  for (int64_t index = 0; index < std::max<int64_t>(spec.expert_count, 1); ++index) {
    const std::string id = absl::StrCat(spec.first_expert + index);
    Expert& expert = layer->experts_.emplace_back();
    const auto find = [&](const char* field, const std::string& pattern,
                          ExpertMatrix& matrix) -> absl::StatusOr<const ResidentWeights*> {
      absl::StatusOr<WeightStore::Entry> found = weights.Find(
          spec.expert_count == 0 ? pattern
                                 : absl::StrReplaceAll(pattern, {{kExpertPlaceholder, id}}));
      if (!found.ok()) return Prefixed(field, found.status());
      matrix = {(*found)->packed.get(), (*found)->activations};
      return layer->matrices_.emplace_back(*std::move(found)).get();
    };
    const ResidentWeights* gate = nullptr;
    if (!spec.gate.empty()) {
      QMM_ASSIGN_OR_RETURN(gate, find("layer.gate: ", spec.gate, expert.gate));
    }
    QMM_ASSIGN_OR_RETURN(const ResidentWeights* up, find("layer.up: ", spec.up, expert.up));
    QMM_ASSIGN_OR_RETURN(const ResidentWeights* down, find("layer.down: ", spec.down, expert.down));
    if (index == 0) {
      QMM_ASSIGN_OR_RETURN(layer->source_, SourceOf(spec, *up, *down, backend));
      first_up = up;
      first_down = down;
    }
    QMM_RETURN_IF_ERROR(CheckAlike(*up, *first_up, /*with_scale=*/false));
    QMM_RETURN_IF_ERROR(CheckAlike(*down, *first_down, /*with_scale=*/false));
    if (gate != nullptr) QMM_RETURN_IF_ERROR(CheckAlike(*gate, *up, /*with_scale=*/true));
  }
  layer->source_.experts = layer->experts_;
  layer->digest_ = DigestOf(layer->matrices_);
  return layer;
}

absl::StatusOr<const Layer*> ResidentLayer::Prepare(Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (!prepared_) {
    QMM_ASSIGN_OR_RETURN(prepared_, stream.PrepareLayer(source_));
  }
  return prepared_.get();
}

bool ResidentLayer::IsCurrent(WeightStore& weights) const {
  return std::ranges::all_of(matrices_, [&](const WeightStore::Entry& matrix) {
    const absl::StatusOr<WeightStore::Entry> held = weights.Find(matrix->name);
    return held.ok() && (*held)->packed == matrix->packed;
  });
}

void ResidentLayer::FlushUsage() {
  const int64_t calls = usage_.calls.exchange(0);
  if (calls == 0) return;
  for (const WeightStore::Entry& matrix : matrices_) matrix->usage->Record(usage_.last, calls);
}

absl::StatusOr<std::shared_ptr<ResidentLayer>> LayerCache::Find(const LayerSpec& spec) {
  std::unique_lock lock(mutex_);
  if (const auto cached = layers_.find(spec); cached != layers_.end() && Revalidate(cached)) {
    cached->second.last_find = ++finds_;
    return cached->second.layer;
  }
  lock.unlock();
  const uint64_t removals = weights_.removals();
  QMM_ASSIGN_OR_RETURN(auto resolved, ResidentLayer::Resolve(spec, weights_, backend_));
  std::shared_ptr<ResidentLayer> layer = reclaimer_.Adopt(std::move(resolved));

  lock.lock();
  // Calls share a batch only if they hold the same object.
  if (const auto raced = layers_.find(spec); raced != layers_.end() && Revalidate(raced)) {
    return raced->second.layer;
  }
  matrices_ += CountedMatrices(*layer);
  while (matrices_ > kMaxMatrices) {
    Erase(std::ranges::min_element(layers_, {},
                                   [](const auto& each) { return each.second.last_find; }));
  }
  layers_.emplace(spec, Cached{layer, removals, ++finds_});
  swept_removals_ = std::min(swept_removals_, removals);  // a sweep may have come meanwhile
  return layer;
}

void LayerCache::DropStale() {
  // Calls take the lock between two layers, as checking a whole model takes milliseconds.
  std::unique_lock lock(mutex_);
  const uint64_t removals = weights_.removals();
  if (std::exchange(swept_removals_, removals) == removals) return;
  std::vector<LayerSpec> unchecked;
  for (const auto& [spec, cached] : layers_) {
    if (cached.removals != removals) unchecked.push_back(spec);
  }
  lock.unlock();
  for (const LayerSpec& spec : unchecked) {
    const std::lock_guard checking(mutex_);
    if (const auto cached = layers_.find(spec); cached != layers_.end()) Revalidate(cached);
  }
}

void LayerCache::FlushUsage() {
  const std::lock_guard lock(mutex_);
  for (const auto& [spec, cached] : layers_) cached.layer->FlushUsage();
}

bool LayerCache::Revalidate(Layers::iterator cached) {
  const uint64_t removals = weights_.removals();
  if (std::exchange(cached->second.removals, removals) == removals) return true;
  if (cached->second.layer->IsCurrent(weights_)) return true;
  Erase(cached);
  return false;
}

void LayerCache::Erase(Layers::iterator cached) {
  matrices_ -= CountedMatrices(*cached->second.layer);
  layers_.erase(cached);
}

}  // namespace qmm::server
