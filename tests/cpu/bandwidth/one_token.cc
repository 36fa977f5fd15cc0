#include "tests/cpu/bandwidth/one_token.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/base/status_macros.h"
#include "kernels/formats/activation.h"

namespace qmm::cpu {

absl::StatusOr<OneToken> OneToken::Create(Stream& stream, bench::Operands& operands,
                                          const bench::Row& row, int64_t rotation_bytes) {
  const auto& [name, layer_experts, top_k, formula] = *row.layer;
  const bench::Shape& shape = row.shapes.front();
  const int gates = formula.gate_packing == GatePacking::kSeparate ? 1 : 0;
  const Matrix up = {.format = row.pair.weights,
                     .rows = shape.n * (PacksGate(formula.gate_packing) ? 2 : 1),
                     .cols = shape.k};
  const Matrix down = {.format = row.pair.weights, .rows = shape.k, .cols = shape.n};
  const int64_t expert_bytes =
      (1 + gates) * (up.value_bytes() + up.scale_bytes()) + down.value_bytes() + down.scale_bytes();
  const int count = std::max<int64_t>(layer_experts, CeilDiv(rotation_bytes, expert_bytes));

  OneToken token(stream);
  token.bytes_ = top_k * expert_bytes;
  QMM_ASSIGN_OR_RETURN(token.ups_, operands.Pack(up, (1 + gates) * count));
  QMM_ASSIGN_OR_RETURN(token.downs_, operands.Pack(down, count));
  const QuantizeOptions activations = {row.pair.activations};
  std::vector<Expert> experts(count);
  for (int i = 0; i < count; ++i) {
    experts[i] = {{gates > 0 ? token.ups_[count + i].get() : nullptr, activations},
                  {token.ups_[i].get(), activations},
                  {token.downs_[i].get(), activations}};
  }
  QMM_ASSIGN_OR_RETURN(token.layer_,
                       stream.PrepareLayer({formula, shape.k, shape.n, shape.k, row.pair, row.pair,
                                            /*routed=*/true, /*first_expert=*/0, experts}));
  QMM_ASSIGN_OR_RETURN(token.rows_, operands.Random({.rows = 1, .cols = shape.k}, 2));
  token.ids_.resize(count);
  std::iota(token.ids_.begin(), token.ids_.end(), 0);
  std::ranges::shuffle(token.ids_, std::mt19937(1));
  token.routing_weights_.assign(top_k, 1.0f / top_k);
  return token;
}

absl::Status OneToken::Call() {
  const int64_t top_k = std::ssize(routing_weights_);
  std::ranges::rotate(ids_, ids_.begin() + top_k);
  const FeedForwardSegment segment = {.input = rows_.matrices[0],
                                      .expert_ids = {ids_.data()},
                                      .routing_weights = {.dtype = DType::kF32,
                                                          .rows = 1,
                                                          .cols = top_k,
                                                          .values = {routing_weights_.data()}},
                                      .output = rows_.matrices[1]};
  QMM_RETURN_IF_ERROR(stream_->FeedForward({layer_.get(), {&segment, 1}}));
  return stream_->Synchronize();
}

}  // namespace qmm::cpu
