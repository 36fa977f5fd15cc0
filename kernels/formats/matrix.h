// Views of dense and quantized matrices in the plain layout of the wire.
#pragma once

#include <cstdint>

#include "qmm/format.h"

namespace qmm {

enum class Memory : uint32_t {
  kHost = 0,    // any host memory
  kPinned = 1,  // host memory that the back end allocated or registered
  kDevice = 2,  // device memory that the back end allocated
};

// Bytes that someone else owns, at any alignment.
struct Buffer {
  void* data = nullptr;
  Memory memory = Memory::kHost;
};

// Row-major and unpadded, but each row of FP4 codes starts on a byte. The spare nibble that ends an
// odd row is written as zero and ignored when read.
struct Matrix {
  Format format = Format::kDense;
  DType dtype = DType::kBF16;  // when dense
  int64_t rows = 0;
  int64_t cols = 0;
  Buffer values;  // elements or codes
  Buffer scales;
  float global_scale = 1.0f;  // NVFP4 only

  constexpr bool dense() const { return format == Format::kDense; }
  constexpr int64_t row_bytes() const {
    return dense() ? cols * SizeOf(dtype) : CodeRowBytes(format, cols);
  }
  constexpr int64_t value_bytes() const { return rows * row_bytes(); }
  constexpr int64_t scale_bytes() const { return dense() ? 0 : ScaleBytes(format, rows, cols); }
};

// What quantizing learned about its input.
struct QuantizeStats {
  float amax = 0.0f;          // the largest finite magnitude
  float global_scale = 1.0f;  // NVFP4's, given or computed; 1 for other formats
  uint64_t non_finite_count = 0;
};

}  // namespace qmm
