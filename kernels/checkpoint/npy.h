// Reads and writes NumPy's .npy files.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/checkpoint/input_file.h"
#include "qmm/format.h"

namespace qmm::checkpoint {

struct NpyArray {
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  std::vector<uint8_t> values;  // little-endian and row-major
  bool from_integers = false;   // whether the file has integers, which booleans are not
};

// Takes versions 1 to 3, in either byte order and either element order. Float64, integers and
// booleans are rounded to F32. Two-byte voids, which is how ml_dtypes saves bfloat16, are BF16.
absl::StatusOr<NpyArray> ParseNpy(ByteSpan file);
absl::StatusOr<NpyArray> ReadNpy(const std::string& path);

// NumPy has no BF16, so those values are written as float32, which holds them exactly.
absl::Status WriteNpy(const std::string& path, DType dtype, std::span<const int64_t> shape,
                      ByteSpan values);

}  // namespace qmm::checkpoint
