// Writes a safetensors file piece by piece, so that no tensor need be in memory whole.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/checkpoint/output_file.h"

namespace qmm::checkpoint {

struct TensorSpec {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  int64_t bytes = 0;
};

class SafetensorsWriter {
 public:
  // The header comes first in the file, so every tensor is declared here.
  static absl::StatusOr<SafetensorsWriter> Create(const std::string& path,
                                                  std::vector<TensorSpec> tensors);

  // Adds to the end of a tensor. Tensors may be filled in any order, and in turns.
  absl::Status Append(const std::string& name, ByteSpan bytes);

  // Puts the file under its name, if every tensor is complete. Until then nothing is there.
  absl::Status Commit();

 private:
  struct Gap {
    int64_t start;
    int64_t end;
  };
  std::unique_ptr<OutputFile> file_;
  std::map<std::string, Gap> unwritten_;
  int64_t data_start_ = 0;
};

}  // namespace qmm::checkpoint
