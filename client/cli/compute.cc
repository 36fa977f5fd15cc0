// gemm, feed_forward and op: calls whose tensors are .npy files.
#include <cmath>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "client/cli/text.h"
#include "client/cli/views.h"
#include "kernels/base/status_macros.h"
#include "kernels/checkpoint/npy.h"

namespace qmm::cli {
namespace {

Tensor ToTensor(checkpoint::NpyArray array) {
  if (array.shape.empty()) array.shape = {1};  // the wire has no scalars
  return {array.dtype, std::move(array.shape), Bytes::Adopt(std::move(array.values))};
}

absl::StatusOr<Tensor> ReadTensor(const std::string& path) {
  QMM_ASSIGN_OR_RETURN(checkpoint::NpyArray array, checkpoint::ReadNpy(path));
  return ToTensor(std::move(array));
}

// ReadNpy rounds integers to float32, which is exact up to this.
constexpr int64_t kExactIds = 1 << 24;

absl::StatusOr<ExpertIds> ReadExpertIds(const std::string& path) {
  QMM_ASSIGN_OR_RETURN(checkpoint::NpyArray array, checkpoint::ReadNpy(path));
  if (!array.from_integers) return absl::InvalidArgumentError(path + ": expected integers");
  const Tensor tensor = ToTensor(std::move(array));
  std::vector<int32_t> ids;
  for (const float id : tensor.values.as<float>()) {
    // A larger id is outside the layer, as -1 is.
    ids.push_back(std::abs(id) < kExactIds ? static_cast<int32_t>(id) : -1);
  }
  return ExpertIds{ExpertIds::Type::kI32, tensor.shape, Bytes::Adopt(std::move(ids))};
}

absl::Status WriteTensor(const std::string& path, const Tensor& tensor) {
  return checkpoint::WriteNpy(path, tensor.dtype, tensor.shape, SpanOf(tensor.values));
}

}  // namespace

absl::Status Gemm(Client& client, const Invocation& invocation) {
  if (invocation.weights.empty()) {
    return absl::InvalidArgumentError("gemm needs --weights=NAME; `qmm ls` lists the names");
  }
  QMM_ASSIGN_OR_RETURN(const Tensor x, ReadTensor(invocation.operands[0]));
  const Operand a = {.source = x,
                     .quantize = {invocation.activations.value_or(Format::kDense)},
                     .quantize_as_stored = !invocation.activations};
  QMM_ASSIGN_OR_RETURN(const TensorResult y,
                       client.ScaledGemm({.a = a,
                                          .b = {WeightsRef{invocation.weights}},
                                          .output_dtype = invocation.output_dtype}));
  return WriteTensor(invocation.operands[1], y.output);
}

absl::Status FeedForward(Client& client, const Invocation& invocation) {
  const FeedForwardLayer& layer = invocation.layer;
  if (layer.up.empty() || layer.down.empty()) {
    return absl::InvalidArgumentError("feed_forward needs --up=NAME and --down=NAME");
  }
  if (int64_t{layer.first_expert} + layer.expert_count > kExactIds) {
    return absl::InvalidArgumentError("feed_forward takes only experts whose ids are below 2^24");
  }
  FeedForwardRequest request = {.layer = layer, .output_dtype = invocation.output_dtype};
  QMM_ASSIGN_OR_RETURN(request.input, ReadTensor(invocation.operands[0]));
  if (!invocation.expert_ids.empty()) {
    QMM_ASSIGN_OR_RETURN(request.expert_ids, ReadExpertIds(invocation.expert_ids));
  }
  if (!invocation.routing_weights.empty()) {
    QMM_ASSIGN_OR_RETURN(request.routing_weights, ReadTensor(invocation.routing_weights));
  }
  QMM_ASSIGN_OR_RETURN(const TensorResult y, client.FeedForward(request));
  return WriteTensor(invocation.operands[1], y.output);
}

absl::Status RunOp(Client& client, const Invocation& invocation) {
  RunOpRequest request = {.name = invocation.operands[0], .arguments = invocation.arguments};
  for (size_t i = 1; i < invocation.operands.size(); ++i) {
    QMM_ASSIGN_OR_RETURN(request.inputs.emplace_back(), ReadTensor(invocation.operands[i]));
  }
  QMM_ASSIGN_OR_RETURN(const TensorsResult result, client.RunOp(request));
  if (result.outputs.size() != invocation.outputs.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat(request.name, " has ", Count(result.outputs.size(), "output"),
                     ", but --output names ", Count(invocation.outputs.size(), "file")));
  }
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    QMM_RETURN_IF_ERROR(WriteTensor(invocation.outputs[i], result.outputs[i]));
  }
  return absl::OkStatus();
}

}  // namespace qmm::cli
