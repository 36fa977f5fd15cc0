// What the shared GPU code asks of an architecture: its layout of weights, and its GEMMs. All
// pointers are to device memory unless they say otherwise.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "kernels/formats/matrix.h"
#include "kernels/gpu/memory.h"
#include "kernels/gpu/runtime.h"
#include "qmm/feed_forward.h"

namespace qmm::gpu {

// Staged activations are padded to a multiple of this many columns.
inline constexpr int kStepK = 128;

struct GemmShape {
  FormatPair pair;
  int64_t m;
  int64_t n;
  int64_t k;
  bool has_fold_scales = false;  // in the PackedWeights of all the product's matrices
};

// The left operand, as staging leaves it. Rows are RoundUp(K, kStepK) elements long, zero past K,
// and aligned to 16 bytes. No row may be read but those that the call names.
struct Activations {
  // Codes as on the wire; or BF16, when dense or widened. Widened, a value is its code times its
  // one-byte block scale, if the format has one.
  const void* values = nullptr;
  // For FP8_1X128, and for the MX formats when not widened: a row's scales as on the wire, one for
  // each block of the padded row, and finite in the padding.
  const void* block_scales = nullptr;
  // Row i's row, tensor or global scale is row_scales[i * row_scale_stride]; 1 when null.
  const float* row_scales = nullptr;
  int row_scale_stride = 1;
};

// The right operand.
struct PackedWeights {
  const void* data = nullptr;  // as PackWeights left it
  // Column j's row, tensor or global scale is column_scales[j * column_scale_stride]; 1 when null.
  const float* column_scales = nullptr;
  const float* bias = nullptr;         // [N], or null
  const float* fold_scales = nullptr;  // [N], from Architecture::FoldScales; or null
  int column_scale_stride = 1;
};

// Where one row of a batch goes. The rows of a batch belong to different requests, each with its
// own buffer, type and bias.
struct RowOutput {
  void* data;         // [N]; a row of a matrix that is aligned to 16 bytes; may be pinned memory
  const float* bias;  // [N] and aligned to 16 bytes, or null. The row's whole bias: see GemmCall.
  DType dtype;
};

// output = round((sum * row scale) * column scale + bias), each step rounded to float32.
struct GemmCall {
  GemmShape shape;
  bool decode = false;  // see Architecture::DecodeRows
  Activations a;
  PackedWeights weights;
  void* output = nullptr;  // [M, N], unpadded, aligned to 16 bytes; may be pinned memory
  DType output_dtype = DType::kBF16;
  // [M], or null. When set, it replaces `output` and `output_dtype`, and weights.bias is null.
  const RowOutput* row_outputs = nullptr;
};

// Consecutive rows of a grouped product that all go through one expert.
struct alignas(16) RowTile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;  // 1 to GroupedGemmCall::tile_rows
};

// The product of rows that are sorted by expert, each with its expert's weights, computed as in
// GemmCall. The host does not know how many rows each expert has: the routing kernel writes
// `tiles`, `tile_count` and `source_rows`. Their contents can be trusted, and are complete at least
// two launches before this one, so a kernel may read them before GridDependencyWait.
struct GroupedGemmCall {
  GemmShape shape;  // M bounds the rows, and N is the width of one matrix
  Activations a;
  // Row i is row source_rows[i] of `a`, scales included; or row i, when this is null.
  const int32_t* source_rows = nullptr;

  // [experts][matrices]. An expert has two matrices if its gate is separate, the gate first.
  const PackedWeights* weights = nullptr;
  int matrices = 1;

  const RowTile* tiles = nullptr;       // an expert's tiles are adjacent
  const int32_t* tile_count = nullptr;  // may be zero
  int max_tiles = 0;                    // bounds *tile_count
  int tile_rows = 0;                    // from Architecture::GroupTileRows

  // [matrices][M][N], aligned to 16 bytes. Rows that are in no tile are left alone.
  void* output = nullptr;
  DType output_dtype = DType::kBF16;
  // Set only where Architecture::FusesActivation allows. The output is then the hidden rows
  // instead: [M][RoundUp(I, kStepK)] in BF16, and zero past the layer's I columns.
  std::optional<FeedForwardFormula> activation;
};

// The kernels for one family of devices. A back end lists its architectures, and the first one that
// runs on the device is used. Implementations are stateless and thread-safe.
class Architecture {
 public:
  virtual ~Architecture() = default;

  virtual bool RunsOn(const Device& device) const = 0;
  // Completes "the kernels need ...".
  virtual std::string_view Requirement() const = 0;

  // Whether activations are staged as BF16, whatever M. True of all dense and NVFP4 activations.
  virtual bool WidensActivations(const GemmShape& shape) const = 0;

  // Requests of at most this many rows are launched apart from larger ones, with `decode` set, so
  // that they can have another order of sums. Zero where one order serves every M.
  virtual int DecodeRows(FormatPair /*pair*/) const { return 0; }

  // A quantize launch that would have fewer blocks than this takes smaller tiles.
  virtual int QuantizeBlocksWanted(const Device& /*device*/) const { return 0; }

  // The size of packed codes and block scales. Row, tensor and global scales are not among them.
  virtual int64_t PackedWeightsBytes(Format format, int64_t n, int64_t k) const = 0;

  // An architecture may fold block scales into wider codes, if that is exact for these weights.
  // This gives what is then left of each row's scales, or nothing. `source` is in host memory.
  virtual std::vector<float> FoldScales(const Matrix& /*source*/) const { return {}; }

  // `source` is in device memory, aligned to 16 bytes. `packed` is aligned to 256 bytes and dirty.
  virtual absl::Status PackWeights(NativeStream stream, const Matrix& source,
                                   void* packed) const = 0;

  // A row's bits depend on neither M nor the row's place. `scratch` has device memory for the
  // launch, should it need any.
  virtual absl::Status Gemm(NativeStream stream, const Device& device, Arena& scratch,
                            const GemmCall& call) const = 0;

  // The height of the row tiles for both of a layer's products, when `rows` rows are routed among
  // `experts` experts. The choice must not change a result.
  virtual int GroupTileRows(FormatPair up, FormatPair down, int64_t rows, int experts) const = 0;

  // Whether GroupedGemm can apply the activation to a layer of `hidden_cols` columns itself.
  virtual bool FusesActivation(GatePacking /*packing*/, int64_t /*hidden_cols*/) const {
    return false;
  }

  // A row's bits depend on neither M, `tile_rows` nor the row's place.
  virtual absl::Status GroupedGemm(NativeStream stream, const Device& device,
                                   const GroupedGemmCall& call) const = 0;
};

}  // namespace qmm::gpu
