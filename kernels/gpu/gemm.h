// What the shared GPU code asks of an architecture's GEMMs. Each GPU back end defines these
// functions once. All pointers are to device memory unless they say otherwise.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/formats/matrix.h"
#include "kernels/gpu/runtime.h"

namespace qmm::gpu {

// Staged activations are padded to a multiple of this many columns.
inline constexpr int kStepK = 128;

struct GemmShape {
  FormatPair pair;
  int64_t m;
  int64_t n;
  int64_t k;
};

// A batch's rows as one operand, its segments one below the other. Rows are RoundUp(K, kStepK)
// elements long, zero past K, and aligned to 16 bytes. Only M rows exist.
struct Activations {
  // Codes as on the wire; or BF16, when dense or widened. Widened, a value is code * block scale.
  const void* values = nullptr;
  // For FP8_1X128 and the MX formats when not widened: a row's scales as on the wire, one for each
  // block of the padded row, and finite in the padding.
  const void* block_scales = nullptr;
  // Row i's row, tensor or global scale is row_scales[i * row_scale_stride]; 1 when null.
  const float* row_scales = nullptr;
  int row_scale_stride = 1;
};

// output = round((sum * row scale) * column scale + bias), each step rounded to float32.
struct GemmCall {
  GemmShape shape;
  bool decode = false;  // see DecodeRows
  Activations a;
  const void* weights = nullptr;  // as PackWeights left them
  // Column j's row, tensor or global scale is column_scales[j * column_scale_stride]; 1 when null.
  const float* column_scales = nullptr;
  int column_scale_stride = 1;
  const float* bias = nullptr;  // [N], or null
  void* output = nullptr;       // [M, N], unpadded, aligned to 16 bytes; may be pinned memory
  DType output_dtype = DType::kBF16;
};

namespace arch {

// Whether this pair's activations are staged as BF16. True of all dense and NVFP4 activations, and
// of no FP8_* ones.
bool WidensActivations(FormatPair pair);

// Requests of at most this many rows are launched apart from larger ones, with `decode` set, so
// that they can have another order of sums. Zero where one order serves every M.
int DecodeRows(FormatPair pair);

// The size of packed codes and block scales. Row, tensor and global scales are not among them.
int64_t PackedWeightsBytes(Format format, int64_t n, int64_t k);

// `source` is in device memory, aligned to 16 bytes. `packed` is aligned to 256 bytes and dirty.
absl::Status PackWeights(NativeStream stream, const Matrix& source, void* packed);

// A row's bits depend on neither M nor the row's place.
absl::Status Gemm(NativeStream stream, const Device& device, const GemmCall& call);

}  // namespace arch
}  // namespace qmm::gpu
