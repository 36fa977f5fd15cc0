#include "client/cli/conversion_plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/checkpoint/checkpoint.h"
#include "kernels/checkpoint/layouts.h"

namespace qmm::cli {
namespace {

using checkpoint::MatchesAny;

constexpr std::string_view kWeightSuffix = ".weight";

// A checkpoint does not record its modules' classes, so their customary names stand in.
bool IsEmbedding(const std::string& name) {
  return MatchesAny({"*emb*.weight", "wte", "wpe", "shared.weight", "relative_attention_bias"},
                    name);
}
bool IsOutputHead(const std::string& name) {
  return name == "output.weight" || name == "head.weight" ||
         MatchesAny({"lm_head", "embed_out", "output_layer", "score", "classifier"}, name);
}
bool IsRouter(const std::string& name) {
  return MatchesAny({"gate.weight", "router", "shared_expert_gate"}, name);
}

// The tensors tell even when config.json is absent or silent.
bool IsQuantized(const checkpoint::ModelFiles& model) {
  const std::vector<std::string> marks = {"weight_scale", "weight_scale_inv", "weight_packed",
                                          "qweight"};
  return model.config().quantized() || std::ranges::any_of(model.tensors(), [&](const auto& entry) {
           const auto& [name, tensor] = entry;
           return tensor->dtype.starts_with("F8_") || MatchesAny(marks, name);
         });
}

std::string GroupOf(const std::string& name) {
  static const std::map<std::string, std::string> kFused = {{"q_proj", "qkv"},
                                                            {"k_proj", "qkv"},
                                                            {"v_proj", "qkv"},
                                                            {"wq", "qkv"},
                                                            {"wk", "qkv"},
                                                            {"wv", "qkv"},
                                                            {"query", "qkv"},
                                                            {"key", "qkv"},
                                                            {"value", "qkv"},
                                                            {"gate_proj", "gate_up"},
                                                            {"up_proj", "gate_up"},
                                                            {"w1", "gate_up"},
                                                            {"w3", "gate_up"},
                                                            {"q_a_proj", "qkv_a"},
                                                            {"kv_a_proj_with_mqa", "qkv_a"}};
  const std::string module = ModuleOf(name);
  const size_t leaf = module.rfind('.') + 1;
  const auto fused = kFused.find(module.substr(leaf));
  return fused == kFused.end() ? name : module.substr(0, leaf) + fused->second;
}

// Empty if the layer is to be converted.
std::string ReasonToKeep(const std::string& name, const checkpoint::StoredTensor& tensor,
                         const Invocation& invocation) {
  if (MatchesAny(invocation.exclude, name)) return "excluded";
  if (!invocation.include.empty() && !MatchesAny(invocation.include, name)) return "not included";
  if (IsOutputHead(name)) {
    if (!invocation.quantize_head) return "the output head";
  } else if (IsEmbedding(name)) {
    return "an embedding";
  } else if (IsRouter(name)) {
    return "a router of experts";
  }
  if (!checkpoint::DenseType(tensor.dtype)) return "of type " + tensor.dtype;
  if (tensor.bytes.empty()) return "empty";
  const int block = BlockCols(invocation.format);
  if (block != kWholeAxis && tensor.shape[1] % block != 0) {
    return absl::StrCat("compressed-tensors needs a multiple of ", block, " columns");
  }
  return "";
}

}  // namespace

std::string ModuleOf(const std::string& weight_name) {
  return weight_name.substr(0, weight_name.size() - kWeightSuffix.size());
}

absl::StatusOr<ConversionPlan> ConversionPlan::Make(const checkpoint::ModelFiles& model,
                                                    const Invocation& invocation) {
  if (IsQuantized(model)) {
    return absl::InvalidArgumentError(
        "the model is quantized already; `qmm put` loads it as it is");
  }
  if (checkpoint::HasConv1d(model)) {
    return absl::UnimplementedError(
        "the model has GPT-2's Conv1D layers, and compressed-tensors holds only Linear ones; "
        "`qmm put --format` serves it without conversion");
  }
  const auto is_head = [](const auto& entry) {
    return entry.first.ends_with(kWeightSuffix) && IsOutputHead(entry.first);
  };
  if (invocation.quantize_head &&
      (model.config().tied_head() || std::ranges::none_of(model.tensors(), is_head))) {
    return absl::InvalidArgumentError(
        "--quantize_head: the output head is absent, or tied to the embedding");
  }
  ConversionPlan plan;
  for (const auto& [name, tensor] : model.tensors()) {
    if (!name.ends_with(kWeightSuffix) || tensor->shape.size() != 2) continue;
    if (std::string reason = ReasonToKeep(name, *tensor, invocation); !reason.empty()) {
      plan.kept[name] = std::move(reason);
      continue;
    }
    const std::string& group = plan.group_of[name] = GroupOf(name);
    plan.groups[group].push_back(name);
  }
  if (plan.groups.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("no layer is left to quantize: ",
                     plan.kept.empty() ? "no matrix is named MODULE.weight"
                                       : checkpoint::Quoted(plan.kept.rbegin()->first) +
                                             ", for one, is kept: " + plan.kept.rbegin()->second));
  }
  return plan;
}

}  // namespace qmm::cli
