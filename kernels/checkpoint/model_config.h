// The JSON files of a model folder: the index of its shards, and how it says it was quantized.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qmm/format.h"

namespace re2 {
class RE2;
}

namespace qmm::checkpoint {

// Maps each tensor's name to the name of its shard.
absl::StatusOr<std::map<std::string, std::string>> ReadShardIndex(const std::string& path);

// How some of a model's layers are quantized.
struct Scheme {
  std::vector<std::string> modules;                       // that it names in full
  std::vector<std::shared_ptr<const re2::RE2>> patterns;  // for the start of a module's name
  bool all_linear = false;                                // whether it covers all the rest

  bool weight_blocks = false;  // FP8 weights have two-dimensional blocks
  QuantizeOptions activations;
  bool static_activations = false;  // each layer has an input scale
  std::string unsupported_weights;  // what, if anything, no format here can stand for
  std::string unsupported_activations;
};

class ModelConfig {
 public:
  // Reads config.json and ModelOpt's hf_quant_config.json, where the folder has them.
  static absl::StatusOr<ModelConfig> Read(const std::string& folder);

  // Whether the files speak of quantization at all.
  bool quantized() const { return quantized_; }
  bool tied_head() const { return tied_head_; }  // to the embedding, if the file says so
  // "model_type" in config.json, or empty.
  const std::string& model_type() const { return model_type_; }

  // Null if the files do not say.
  const Scheme* SchemeOf(const std::string& module) const;

 private:
  bool quantized_ = false;
  bool tied_head_ = false;
  std::string model_type_;
  std::vector<Scheme> schemes_;
};

}  // namespace qmm::checkpoint
