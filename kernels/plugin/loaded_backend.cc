#include "kernels/plugin/loaded_backend.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/host.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/utf8.h"
#include "kernels/plugin/abi.h"
#include "kernels/plugin/fallbacks.h"

namespace qmm {
namespace {

using abi::Call;
using abi::ToC;

constexpr int64_t kAlignment = 256;

class LoadedWeights final : public Weights {
 public:
  LoadedWeights(const QmmBackendApi& api, void* backend, void* handle, int64_t device_bytes)
      : api_(api), backend_(backend), handle_(handle), device_bytes_(device_bytes) {}
  ~LoadedWeights() override { api_.destroy_weights(backend_, handle_); }

  int64_t device_bytes() const override { return device_bytes_; }
  const void* handle() const { return handle_; }

 private:
  const QmmBackendApi& api_;
  void* const backend_;
  void* const handle_;
  const int64_t device_bytes_;
};

const void* HandleOf(const Weights* weights) {
  return weights ? static_cast<const LoadedWeights*>(weights)->handle() : nullptr;
}

// A layer that the back end has prepared, or else one that runs through its gemm.
class LoadedLayer final : public Layer {
 public:
  LoadedLayer(const QmmBackendApi& api, void* backend, const LayerSource& source)
      : api_(api),
        backend_(backend),
        experts_(source.experts.begin(), source.experts.end()),
        source_(source) {
    source_.experts = experts_;
  }
  ~LoadedLayer() override {
    if (handle_) api_.destroy_layer(backend_, *handle_);
  }

  absl::Status Prepare(void* stream) {
    std::deque<QmmQuantizeOptions> options;
    const auto convert = [&](const ExpertMatrix& matrix) {
      return QmmExpertMatrix{HandleOf(matrix.weights),
                             &options.emplace_back(ToC(matrix.activations))};
    };
    std::vector<QmmExpert> experts;
    experts.reserve(experts_.size());
    for (const auto& [gate, up, down] : experts_) {
      experts.push_back({convert(gate), convert(up), convert(down)});
    }
    const FeedForwardFormula& formula = source_.formula;
    const QmmLayerSource source = {
        .struct_size = sizeof(QmmLayerSource),
        .activation = static_cast<QmmActivation>(formula.activation),
        .gate_packing = static_cast<QmmGatePacking>(formula.gate_packing),
        .alpha = formula.alpha,
        .limit = formula.limit,
        .up_offset = formula.up_offset,
        .weight_inputs = formula.weight_inputs,
        .input_cols = source_.input_cols,
        .hidden_cols = source_.hidden_cols,
        .output_cols = source_.output_cols,
        .up_pair = ToC(source_.up_pair),
        .down_pair = ToC(source_.down_pair),
        .routed = source_.routed,
        .first_expert = source_.first_expert,
        .experts = experts.data(),
        .expert_count = experts.size()};
    void* handle = nullptr;
    const absl::Status status = Call(api_.prepare_layer, stream, &source, &handle);
    if (status.ok()) handle_ = handle;
    return absl::IsUnimplemented(status) ? absl::OkStatus() : status;
  }

  const LayerSource& source() const { return source_; }
  std::optional<void*> handle() const { return handle_; }

 private:
  const QmmBackendApi& api_;
  void* const backend_;
  const std::vector<Expert> experts_;
  LayerSource source_;
  std::optional<void*> handle_;  // set if the back end has prepared the layer
};

// A batch's segments in C form. The table keeps its capacity, so calls do not allocate.
template <typename CSegment>
class SegmentTable {
 public:
  template <typename Segment>
  const CSegment* const* Fill(std::span<const Segment> segments) {
    entries_.resize(std::max(entries_.size(), segments.size()));
    pointers_.resize(entries_.size());
    for (size_t i = 0; i < segments.size(); ++i) {
      Convert(segments[i], entries_[i]);
      pointers_[i] = &entries_[i].segment;
    }
    return pointers_.data();
  }

 private:
  struct Entry {
    CSegment segment;
    QmmQuantizeOptions options;
    QmmMatrix bias;
  };

  static void Convert(const QuantizeSegment& from, Entry& to) {
    to.options = ToC(from.options);
    to.segment = {sizeof(CSegment), ToC(from.input), &to.options, ToC(from.output),
                  reinterpret_cast<QmmQuantizeStats*>(from.stats)};
  }

  static void Convert(const GemmSegment& from, Entry& to) {
    to.options = ToC(from.quantize);
    if (from.bias) to.bias = ToC(*from.bias);
    to.segment = {sizeof(CSegment), ToC(from.a), &to.options, from.bias ? &to.bias : nullptr,
                  ToC(from.output)};
  }

  static void Convert(const FeedForwardSegment& from, Entry& to) {
    to.segment = {.struct_size = sizeof(CSegment),
                  .input = ToC(from.input),
                  .expert_ids = ToC(from.expert_ids),
                  .id_bytes = static_cast<uint32_t>(from.id_bytes),
                  .routing_weights = ToC(from.routing_weights),
                  .output = ToC(from.output)};
  }

  std::vector<Entry> entries_;
  std::vector<const CSegment*> pointers_;
};

absl::Status Lacks(const char* entry_point) {
  return absl::UnimplementedError(absl::StrCat("this back end has no ", entry_point));
}

class LoadedStream final : public Stream {
 public:
  LoadedStream(const QmmBackendApi& api, void* backend, void* handle)
      : api_(api), backend_(backend), handle_(handle) {}
  ~LoadedStream() override {
    if (api_.create_stream && api_.destroy_stream) api_.destroy_stream(handle_);
  }

  absl::Status Quantize(std::span<const QuantizeSegment> segments) override {
    if (!api_.quantize) return Lacks("quantize");
    return Call(api_.quantize, handle_, quantize_table_.Fill(segments), segments.size());
  }

  absl::Status Dequantize(const Matrix& input, const Matrix& output) override {
    if (!api_.dequantize) return Lacks("dequantize");
    const QmmMatrix c_input = ToC(input);
    const QmmMatrix c_output = ToC(output);
    return Call(api_.dequantize, handle_, &c_input, &c_output);
  }

  absl::Status Gemm(const GemmBatch& batch) override {
    const QmmGemmBatch c_batch = {.struct_size = sizeof(QmmGemmBatch),
                                  .weights = HandleOf(batch.weights),
                                  .segments = gemm_table_.Fill(batch.segments),
                                  .segment_count = batch.segments.size(),
                                  .same_activations = batch.same_activations};
    return Call(api_.gemm, handle_, &c_batch);
  }

  absl::Status Copy(Buffer to, Buffer from, int64_t bytes) override {
    if (api_.copy) return Call(api_.copy, handle_, ToC(to), ToC(from), bytes);
    QMM_RETURN_IF_ERROR(Synchronize());
    if (bytes > 0) std::memcpy(to.data, from.data, bytes);
    return absl::OkStatus();
  }

  absl::Status Synchronize() override {
    return api_.synchronize ? Call(api_.synchronize, handle_) : absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Weights>> PackWeights(const WeightsSource& source) override {
    if (!api_.pack_weights || !api_.destroy_weights || !api_.gemm) return Lacks("gemm");
    const QmmMatrix bias = ToC(source.bias.value_or(Matrix{}));
    const QmmWeightsSource c_source = {.struct_size = sizeof(QmmWeightsSource),
                                       .matrix = ToC(source.matrix),
                                       .bias = source.bias ? &bias : nullptr,
                                       .transient = source.transient};
    void* weights = nullptr;
    int64_t device_bytes = source.matrix.value_bytes() + source.matrix.scale_bytes();
    QMM_RETURN_IF_ERROR(Call(api_.pack_weights, handle_, &c_source, &weights, &device_bytes));
    return std::make_unique<LoadedWeights>(api_, backend_, weights, device_bytes);
  }

  absl::StatusOr<std::unique_ptr<Layer>> PrepareLayer(const LayerSource& source) override {
    auto layer = std::make_unique<LoadedLayer>(api_, backend_, source);
    if (api_.prepare_layer) QMM_RETURN_IF_ERROR(layer->Prepare(handle_));
    return layer;
  }

  absl::Status FeedForward(const FeedForwardBatch& batch) override {
    const auto& layer = static_cast<const LoadedLayer&>(*batch.layer);
    if (!layer.handle()) return FeedForwardThroughGemm(*this, layer.source(), batch.segments);
    const QmmFeedForwardBatch c_batch = {.struct_size = sizeof(QmmFeedForwardBatch),
                                         .layer = *layer.handle(),
                                         .segments = feed_forward_table_.Fill(batch.segments),
                                         .segment_count = batch.segments.size()};
    return Call(api_.feed_forward, handle_, &c_batch);
  }

  absl::Status ReorderScales(const ScaleReordering& reordering) override {
    if (api_.reorder_scales) {
      const auto& [to, from, rows, cols, to_swizzled] = reordering;
      const QmmScaleReordering c_reordering = {
          sizeof(QmmScaleReordering), ToC(to), ToC(from), rows, cols, to_swizzled};
      absl::Status status = Call(api_.reorder_scales, handle_, &c_reordering);
      if (!absl::IsUnimplemented(status)) return status;
    }
    return ReorderScalesOnHost(*this, reordering);
  }

  void* native_handle() override {
    return api_.native_stream ? api_.native_stream(handle_) : nullptr;
  }

 private:
  const QmmBackendApi& api_;
  void* const backend_;
  void* const handle_;
  SegmentTable<QmmQuantizeSegment> quantize_table_;
  SegmentTable<QmmGemmSegment> gemm_table_;
  SegmentTable<QmmFeedForwardSegment> feed_forward_table_;
};

// Leaves out the formats of later releases, which no caller can ask for.
absl::StatusOr<BackendInfo> ReadInfo(const QmmBackendInfo* theirs) {
  if (!abi::IsWhole(theirs)) {
    return absl::FailedPreconditionError("describe returned a null or short QmmBackendInfo");
  }
  const QmmBackendInfo given = abi::Widen(theirs);
  if ((given.format_count > 0 && !given.formats) || (given.pair_count > 0 && !given.pairs)) {
    return absl::FailedPreconditionError("QmmBackendInfo counts formats or pairs that are null");
  }
  BackendInfo info = {.device = ValidUtf8(given.device ? given.device : ""),
                      .kind = DeviceKind{std::min<uint32_t>(given.kind, QMM_DEVICE_OTHER)},
                      .ordinal = given.ordinal,
                      .streams = std::max(given.streams, 1)};
  const auto quantized = [](QmmFormat format) { return format >= 1 && format <= kFormats.size(); };
  for (const QmmFormat format : std::span(given.formats, given.format_count)) {
    if (quantized(format)) info.formats.push_back(Format{format});
  }
  for (const auto [activations, weights] : std::span(given.pairs, given.pair_count)) {
    if (quantized(weights) && (activations == QMM_FORMAT_DENSE || quantized(activations))) {
      info.pairs.push_back({Format{activations}, Format{weights}});
    }
  }
  return info;
}

absl::Status CheckEntryPoints(const QmmBackendApi& api, const BackendInfo& info) {
  const char* fault = nullptr;
  if (!info.formats.empty() && !(api.quantize && api.dequantize)) {
    fault = "it lists formats, so it needs quantize and dequantize";
  } else if (!info.pairs.empty() && !(api.pack_weights && api.destroy_weights && api.gemm)) {
    fault = "it lists pairs, so it needs pack_weights, destroy_weights and gemm";
  } else if (info.kind != DeviceKind::kCpu && !(api.allocate && api.copy)) {
    fault = "its device is not a CPU, so it needs allocate, deallocate and copy";
  } else if (!api.allocate != !api.deallocate) {
    fault = "it needs both allocate and deallocate, or neither";
  } else if (!api.prepare_layer != !api.destroy_layer || !api.prepare_layer != !api.feed_forward) {
    fault = "it needs all of prepare_layer, destroy_layer and feed_forward, or none";
  }
  return fault ? absl::FailedPreconditionError(fault) : absl::OkStatus();
}

class LoadedBackend final : public Backend {
 public:
  LoadedBackend(const QmmBackendApi& api, void* handle) : api_(api), handle_(handle) {}
  ~LoadedBackend() override {
    if (api_.destroy) api_.destroy(handle_);
  }

  absl::Status Describe() {
    QMM_ASSIGN_OR_RETURN(info_, ReadInfo(api_.describe(handle_)));
    return CheckEntryPoints(api_, info_);
  }

  const BackendInfo& info() const override { return info_; }

  absl::StatusOr<int64_t> FreeBytes() override {
    if (!api_.free_bytes) return AvailableMemory();
    int64_t bytes = 0;
    QMM_RETURN_IF_ERROR(Call(api_.free_bytes, handle_, &bytes));
    return bytes;
  }

  int64_t ScratchBytes() const override {
    return api_.scratch_bytes ? api_.scratch_bytes(handle_) : 0;
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    void* stream = handle_;
    if (api_.create_stream) QMM_RETURN_IF_ERROR(Call(api_.create_stream, handle_, &stream));
    return std::make_unique<LoadedStream>(api_, handle_, stream);
  }

  absl::StatusOr<Buffer> Allocate(Memory memory, int64_t bytes) override {
    Buffer buffer = {.memory = memory};
    if (api_.allocate) {
      QMM_RETURN_IF_ERROR(
          Call(api_.allocate, handle_, static_cast<QmmMemory>(memory), bytes, &buffer.data));
    } else if (memory == Memory::kDevice) {
      return Lacks("device memory");
    } else if (posix_memalign(&buffer.data, kAlignment, bytes) != 0) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
    }
    return buffer;
  }

  void Free(Buffer buffer) override {
    api_.deallocate ? api_.deallocate(handle_, ToC(buffer)) : std::free(buffer.data);
  }

  absl::Status Pin(void* data, int64_t bytes) override {
    return api_.pin ? Call(api_.pin, handle_, data, bytes) : absl::OkStatus();
  }

  void Unpin(void* data) override {
    if (api_.unpin) api_.unpin(handle_, data);
  }

  absl::StatusOr<std::string> ExportDeviceMemory(void* data) override {
    if (!api_.export_device_memory) return Backend::ExportDeviceMemory(data);
    char handle[256];
    size_t bytes = sizeof handle;
    QMM_RETURN_IF_ERROR(Call(api_.export_device_memory, handle_, data, +handle, &bytes));
    return std::string(handle, std::min(bytes, sizeof handle));
  }

 private:
  const QmmBackendApi api_;
  void* const handle_;
  BackendInfo info_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> StartBackend(const QmmBackendApi& api,
                                                      const PluginArgs& args) {
  void* handle = nullptr;
  if (api.create) QMM_RETURN_IF_ERROR(Call(api.create, abi::ArgsView(args).get(), &handle));
  auto backend = std::make_unique<LoadedBackend>(api, handle);
  QMM_RETURN_IF_ERROR(backend->Describe());
  return backend;
}

}  // namespace qmm
