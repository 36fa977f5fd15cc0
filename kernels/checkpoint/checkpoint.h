// Plans the upload of a checkpoint from its headers alone: which layers load, and what is skipped.
//
//   QMM_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path, options));
//   QMM_RETURN_IF_ERROR(checkpoint.CheckNotEmpty());
//   for (const Layer& layer : checkpoint.layers()) {
//     QMM_ASSIGN_OR_RETURN(const LoadedLayer loaded, checkpoint.Load(layer));
//     ...
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/checkpoint/layer.h"
#include "kernels/checkpoint/model_files.h"

namespace qmm::checkpoint {

struct SkippedTensor {
  std::string name;
  std::string reason;
};

class Checkpoint {
 public:
  struct Options {
    Format format = Format::kDense;  // for dense matrices, which are skipped without one
    // Replaces what the checkpoint says. A dense one says BF16, where the format allows that.
    std::optional<Format> activations;
    // Shell patterns for a whole name, or for a run of its dotted parts: "lm_head", "layers.0",
    // "*_proj". A layer loads if some `include` matches, or there is none, and no `exclude` does.
    std::vector<std::string> include;
    std::vector<std::string> exclude;
  };

  // `path` is a safetensors file or a model folder.
  static absl::StatusOr<Checkpoint> Open(const std::string& path, const Options& options);

  const ModelFiles& files() const { return files_; }
  const std::vector<Layer>& layers() const { return layers_; }
  // Every tensor that is part of no layer above.
  const std::vector<SkippedTensor>& skipped() const { return skipped_; }

  // An error that gives the reasons, if no layer loads.
  absl::Status CheckNotEmpty() const;

  // The views live as long as both the result and this object. Pages that earlier layers brought
  // into memory are returned to the system first.
  absl::StatusOr<LoadedLayer> Load(const Layer& layer) const;

 private:
  Checkpoint(std::string path, ModelFiles files)
      : path_(std::move(path)), files_(std::move(files)) {}
  absl::Status Plan(const Options& options);

  std::string path_;
  ModelFiles files_;
  std::vector<Layer> layers_;
  std::vector<SkippedTensor> skipped_;
};

// Whether any of the patterns matches, as Options describes.
bool MatchesAny(const std::vector<std::string>& patterns, const std::string& name);

}  // namespace qmm::checkpoint
