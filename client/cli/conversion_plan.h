// Which of a dense model's tensors `qmm quantize` converts, and which of them share a scale.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/commands.h"
#include "kernels/checkpoint/model_files.h"

namespace qmm::cli {

// Tensors go by their names in the input, which for a layer is MODULE.weight.
struct ConversionPlan {
  static absl::StatusOr<ConversionPlan> Make(const checkpoint::ModelFiles& model,
                                             const Invocation& invocation);

  // Each layer to convert, and its group. Engines fuse a group's layers into one matrix.
  std::map<std::string, std::string> group_of;
  std::map<std::string, std::vector<std::string>> groups;
  // The other modules with a matrix, and why each stays dense.
  std::map<std::string, std::string> kept;
};

std::string ModuleOf(const std::string& weight_name);

}  // namespace qmm::cli
