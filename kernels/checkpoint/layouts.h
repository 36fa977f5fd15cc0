// Recognizes how each producer names and shapes the tensors of a layer.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/checkpoint/layer.h"
#include "kernels/checkpoint/model_files.h"

namespace qmm::checkpoint {

// The name of the layer whose elements or codes would be in this tensor.
std::string LayerName(const std::string& tensor_name);

// Whether the model's c_attn, c_fc and c_proj layers are GPT-2's Conv1D, which is stored [K, N].
// Other families use the same names for ordinary layers.
bool HasConv1d(const ModelFiles& files);

// The layers whose elements or codes are in the named tensor: one, or one for each expert. A dense
// layer's format is left kDense. UNIMPLEMENTED says why a tensor is no layer that qmm can serve,
// and INVALID_ARGUMENT how a layer's tensors contradict each other.
absl::StatusOr<std::vector<Layer>> RecognizeLayers(const ModelFiles& files, bool conv1d,
                                                   const std::string& tensor_name);

}  // namespace qmm::checkpoint
