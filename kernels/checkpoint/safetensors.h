// Reads safetensors files: a header's length, the header in JSON, then the tensors' bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/checkpoint/mapped_file.h"
#include "qmm/format.h"

namespace qmm::checkpoint {

struct StoredTensor {
  std::string dtype;  // as the file spells it: "F32", "BF16", "U8", "F8_E4M3", ...
  std::vector<int64_t> shape;
  ByteSpan bytes;  // little-endian and row-major, at any alignment
};

using TensorMap = std::map<std::string, StoredTensor, std::less<>>;

// Of an array at any alignment.
template <typename T>
T Element(ByteSpan bytes, size_t index) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof(T)], sizeof(T));
  return value;
}

// The tensors point into `file`. A dtype that this reader does not know keeps its bytes unchecked.
absl::StatusOr<TensorMap> ParseSafetensors(ByteSpan file);

// Tensors' bytes stay valid while any copy of this object does.
class SafetensorsFile {
 public:
  static absl::StatusOr<SafetensorsFile> Open(const std::string& path);

  const TensorMap& tensors() const { return tensors_; }
  const MappedFile& mapping() const { return mapping_; }

 private:
  MappedFile mapping_;
  TensorMap tensors_;
};

// Converts between DType and its spelling in a safetensors file.
std::optional<DType> DenseType(std::string_view dtype);
std::string StoredName(DType dtype);

// The size of an array, or nothing if its non-zero extents multiply past 2^60 bits.
std::optional<int64_t> ArrayBytes(std::span<const int64_t> shape, int element_bits);

// Such as "[2, 3]".
std::string ShapeText(std::span<const int64_t> shape);

}  // namespace qmm::checkpoint
