#include "kernels/checkpoint/layer_names.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace qmm::checkpoint {

bool MatchesAny(const std::vector<std::string>& patterns, const std::string& name) {
  const std::string dotted = "." + name + ".";
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return pattern == name || fnmatch(("*." + pattern + ".*").c_str(), dotted.c_str(), 0) == 0;
  });
}

bool IsNumbered(const std::string& name) {
  const std::vector<absl::string_view> parts = absl::StrSplit(name, '.', absl::SkipEmpty());
  return std::ranges::any_of(
      parts, [](absl::string_view part) { return std::ranges::all_of(part, absl::ascii_isdigit); });
}

LayerKind KindOf(const std::string& name, int64_t rows, const ModelConfig& config) {
  if (name == "output.weight" || name == "head.weight" ||
      MatchesAny({"lm_head", "embed_out", "output_layer", "score", "classifier"}, name)) {
    return LayerKind::kOutputHead;
  }
  if (MatchesAny({"*emb*.weight", "wte", "wpe", "shared.weight", "relative_attention_bias"},
                 name)) {
    return LayerKind::kEmbedding;
  }
  if (MatchesAny({"gate.weight", "gate.wg", "router", "shared_expert_gate"}, name)) {
    return LayerKind::kRouter;
  }
  const bool head = rows == config.vocab_size && !IsNumbered(name);
  return head ? LayerKind::kOutputHead : LayerKind::kLinear;
}

}  // namespace qmm::checkpoint
