// A back end as C++ sees it, on both sides of the C ABI: back ends implement these classes and
// export them, and the loader hands them to the server, the tests and the benchmarks.
//
// Callers validate first. A back end may assume served formats, valid options, matching shapes of
// 1 to kMaxExtent rows and columns, and outputs that overlap nothing. It may not assume anything of
// the bytes in activations or inputs, which a client can change during the call: they may spoil
// that segment's result and nothing else.
//
// Errors: RESOURCE_EXHAUSTED fails one call and leaves the back end usable. DATA_LOSS means that
// the device is lost, and that every later call will fail too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/formats/matrix.h"
#include "qmm/feed_forward.h"

namespace qmm {

inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

// A matrix packed into a back end's own layout. Immutable, and usable on any stream of that back
// end. Destroy it, on any thread, only after the streams that used it have synchronized.
class Weights {
 public:
  virtual ~Weights() = default;
  virtual int64_t device_bytes() const = 0;
};

struct WeightsSource {
  Matrix
      matrix;  // quantized, [N, K], not in device memory; no NaN, and no negative or infinite scale
  std::optional<Matrix> bias;  // dense, [1, N], not in device memory
  bool transient = false;      // for one call, so better taken from a pool than allocated
};

// One request's share of a Quantize batch.
struct QuantizeSegment {
  Matrix input;  // dense
  QuantizeOptions options;
  // Of the input's shape. Quantized, in options.format; or dense, in the input's type, for fake
  // quantization. Its global_scale is not read.
  Matrix output;
  QuantizeStats* stats = nullptr;  // host memory, never null
};

// One request's share of a ScaledGemm batch: output = a * weights^T + bias.
struct GemmSegment {
  Matrix a;                    // [M, K]
  QuantizeOptions quantize;    // applied to a dense `a`; with kDense it is rounded to BF16
  std::optional<Matrix> bias;  // dense, [1, N]; never with weights that have their own
  Matrix output;               // dense, [M, N]

  Format a_format() const { return a.dense() ? quantize.format : a.format; }
};

struct GemmBatch {
  const Weights* weights = nullptr;
  std::span<const GemmSegment> segments;  // at least one, all of one a_format()
  // A promise that the stream's previous call was a Gemm whose segments had the same `a` and
  // `quantize`, so that the back end may skip quantizing them again.
  bool same_activations = false;
};

inline constexpr int64_t kMaxExperts = 4096;
inline constexpr int64_t kMaxTopK = 64;

struct ExpertMatrix {
  const Weights* weights = nullptr;
  QuantizeOptions activations;  // how its input rows are quantized, each row by itself
};

struct Expert {
  ExpertMatrix gate;  // [I, H]; its weights are null unless the packing is kSeparate
  ExpertMatrix up;    // [I, H], or [2I, H] with the gate's rows
  ExpertMatrix down;  // [O, I]
};

// A feed-forward layer. Its experts agree in everything but their values, their biases and their
// activations' static scales, and an expert's gate and up have the same `activations`. Some
// matrices may have a bias where others have none.
struct LayerSource {
  FeedForwardFormula formula;
  int64_t input_cols = 0;   // H
  int64_t hidden_cols = 0;  // I
  int64_t output_cols = 0;  // O
  FormatPair up_pair{};     // the gate's too
  FormatPair down_pair{};
  bool routed = false;              // a dense layer has one expert, and its calls have no routing
  int64_t first_expert = 0;         // the id that chooses experts[0]
  std::span<const Expert> experts;  // 1 to kMaxExperts
};

// A layer as a back end has prepared it. Immutable, and usable on any stream of that back end.
// Destroy it as you would Weights, and before the weights that it refers to.
class Layer {
 public:
  virtual ~Layer() = default;
};

// One request's share of a FeedForward batch.
struct FeedForwardSegment {
  Matrix input;  // dense, [M, H]
  // The next three describe the routing, and are unset for a dense layer.
  Buffer expert_ids;       // [M, top_k] signed integers; an id outside the layer adds nothing
  int id_bytes = 4;        // 4 or 8
  Matrix routing_weights;  // dense, [M, top_k], where top_k is 1 to kMaxTopK
  Matrix output;           // dense, [M, O]
};

struct FeedForwardBatch {
  const Layer* layer = nullptr;
  std::span<const FeedForwardSegment> segments;  // at least one, all of one top_k
};

// Copies one-byte block scales between row-major order and the order of kernels/formats/swizzle.h.
struct ScaleReordering {
  Buffer to;
  Buffer from;
  int64_t rows = 0;  // of scales, without the swizzled order's padding
  int64_t cols = 0;
  bool to_swizzled = false;
};

// An ordered queue of work, used by one thread at a time. A call may return before its work is
// done: its descriptors may then go, but its buffers, weights and stats must stay, and its results
// are in place only when Synchronize returns, which is due even after a failed call. A call may
// read what an earlier one writes without a Synchronize between them only in device memory. A
// segment's result never depends on the other segments.
class Stream {
 public:
  virtual ~Stream() = default;

  // The segments share options.format, and either all or none of them are fake.
  virtual absl::Status Quantize(std::span<const QuantizeSegment> segments) = 0;
  virtual absl::Status Dequantize(const Matrix& input, const Matrix& output) = 0;
  virtual absl::Status Gemm(const GemmBatch& batch) = 0;
  virtual absl::Status Copy(Buffer to, Buffer from, int64_t bytes) = 0;
  virtual absl::Status Synchronize() = 0;

  // Synchronizes, so the source may go as soon as it returns.
  virtual absl::StatusOr<std::unique_ptr<Weights>> PackWeights(const WeightsSource& source) = 0;

  // A back end need not have the next three. The loader serves them for it through the calls above.
  // PrepareLayer synchronizes, so the source may go as soon as it returns.
  virtual absl::StatusOr<std::unique_ptr<Layer>> PrepareLayer(const LayerSource& /*source*/) {
    return absl::UnimplementedError("this back end has no kernels for whole layers");
  }
  virtual absl::Status FeedForward(const FeedForwardBatch& /*batch*/) {
    return absl::UnimplementedError("this back end has no kernels for whole layers");
  }
  virtual absl::Status ReorderScales(const ScaleReordering& /*reordering*/) {
    return absl::UnimplementedError("this back end has no kernel that reorders scales");
  }

  // The cudaStream_t or hipStream_t behind this stream, or null. Once a call on device memory has
  // run, the same call can be captured into a graph there.
  virtual void* native_handle() { return nullptr; }
};

enum class DeviceKind : uint32_t { kCpu = 0, kCuda = 1, kHip = 2, kOther = 3 };

struct BackendInfo {
  std::string device;                  // a name for people
  DeviceKind kind = DeviceKind::kCpu;  // a kCpu back end has no Memory::kDevice
  int ordinal = 0;                     // among the devices of its kind
  int streams = 1;                     // how many are worth running at once
  std::vector<Format> formats;         // served by Quantize and Dequantize
  std::vector<FormatPair> pairs;       // served by Gemm
};

// One device. Thread-safe; outlives its streams, weights and memory.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendInfo& info() const = 0;
  virtual absl::StatusOr<int64_t> FreeBytes() = 0;
  // The working memory that its streams keep from call to call. Never waits.
  virtual int64_t ScratchBytes() const { return 0; }
  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateStream() = 0;

  // kPinned or kDevice memory, aligned to 256 bytes and not cleared. Slow, so callers keep pools.
  virtual absl::StatusOr<Buffer> Allocate(Memory memory, int64_t bytes) = 0;
  virtual void Free(Buffer buffer) = 0;

  // Makes whole pages of the caller's memory kPinned, until Unpin.
  virtual absl::Status Pin(void* /*data*/, int64_t /*bytes*/) { return absl::OkStatus(); }
  virtual void Unpin(void* /*data*/) {}

  // The bytes of a CUDA or HIP IPC handle to a whole kDevice allocation.
  virtual absl::StatusOr<std::string> ExportDeviceMemory(void* /*data*/) {
    return absl::UnimplementedError("this back end has no device memory to share");
  }
};

// The --plugin_arg settings for one plugin. A key that it does not know is INVALID_ARGUMENT.
using PluginArgs = std::map<std::string, std::string>;

}  // namespace qmm
