#include "kernels/plugin/export.h"

#include <cstring>
#include <utility>
#include <vector>

#include "kernels/base/build_info.h"
#include "kernels/base/status_macros.h"
#include "kernels/plugin/abi.h"

namespace qmm {
namespace {

using abi::Answer;
using abi::FromC;

// What a `backend` handle points to.
struct ExportedBackend {
  std::unique_ptr<Backend> backend;
  std::vector<QmmFormat> formats;
  std::vector<QmmFormatPair> pairs;
  QmmBackendInfo info;
};

// What a `stream` handle points to. The vectors keep their capacity, so calls do not allocate.
struct ExportedStream {
  std::unique_ptr<Stream> stream;
  std::vector<QuantizeSegment> quantize_segments;
  std::vector<GemmSegment> gemm_segments;
  std::vector<FeedForwardSegment> feed_forward_segments;
};

Backend& BackendOf(void* handle) { return *static_cast<ExportedBackend*>(handle)->backend; }
Stream& StreamOf(void* handle) { return *static_cast<ExportedStream*>(handle)->stream; }

template <typename CSegment, typename Segment>
void ReadSegments(const CSegment* const* given, size_t count, std::vector<Segment>& segments) {
  segments.clear();
  for (size_t i = 0; i < count; ++i) segments.push_back(FromC(*given[i]));
}

BackendFactory exported_factory = nullptr;

void FillInfo(ExportedBackend& exported) {
  const BackendInfo& info = exported.backend->info();
  for (const Format format : info.formats) {
    exported.formats.push_back(static_cast<QmmFormat>(format));
  }
  for (const FormatPair pair : info.pairs) exported.pairs.push_back(abi::ToC(pair));
  exported.info = {.struct_size = sizeof(QmmBackendInfo),
                   .device = info.device.c_str(),
                   .kind = static_cast<QmmDeviceKind>(info.kind),
                   .ordinal = info.ordinal,
                   .streams = info.streams,
                   .formats = exported.formats.data(),
                   .format_count = exported.formats.size(),
                   .pairs = exported.pairs.data(),
                   .pair_count = exported.pairs.size()};
}

QmmCode Create(const QmmArgs* given, void** backend, QmmError* error) {
  return Answer(error, [&]() -> absl::Status {
    PluginArgs args;
    for (size_t i = 0; i < given->count; ++i) args.emplace(given->keys[i], given->values[i]);
    auto exported = std::make_unique<ExportedBackend>();
    QMM_ASSIGN_OR_RETURN(exported->backend, exported_factory(args));
    FillInfo(*exported);
    *backend = exported.release();
    return absl::OkStatus();
  });
}

void Destroy(void* backend) noexcept { delete static_cast<ExportedBackend*>(backend); }

const QmmBackendInfo* Describe(void* backend) {
  return &static_cast<ExportedBackend*>(backend)->info;
}

QmmCode FreeBytes(void* backend, int64_t* bytes, QmmError* error) {
  return Answer(error, [&]() -> absl::Status {
    QMM_ASSIGN_OR_RETURN(*bytes, BackendOf(backend).FreeBytes());
    return absl::OkStatus();
  });
}

int64_t ScratchBytes(void* backend) { return BackendOf(backend).ScratchBytes(); }

QmmCode Allocate(void* backend, QmmMemory memory, int64_t bytes, void** data, QmmError* error) {
  return Answer(error, [&]() -> absl::Status {
    QMM_ASSIGN_OR_RETURN(const Buffer buffer, BackendOf(backend).Allocate(Memory{memory}, bytes));
    *data = buffer.data;
    return absl::OkStatus();
  });
}

void Deallocate(void* backend, QmmBuffer buffer) noexcept {
  BackendOf(backend).Free(FromC(buffer));
}

QmmCode Pin(void* backend, void* data, int64_t bytes, QmmError* error) {
  return Answer(error, [&] { return BackendOf(backend).Pin(data, bytes); });
}

void Unpin(void* backend, void* data) noexcept { BackendOf(backend).Unpin(data); }

QmmCode ExportDeviceMemory(void* backend, void* data, void* handle, size_t* handle_bytes,
                           QmmError* error) {
  return Answer(error, [&]() -> absl::Status {
    QMM_ASSIGN_OR_RETURN(const std::string bytes, BackendOf(backend).ExportDeviceMemory(data));
    if (bytes.size() > *handle_bytes) return absl::InternalError("the IPC handle is too long");
    *handle_bytes = bytes.copy(static_cast<char*>(handle), bytes.size());
    return absl::OkStatus();
  });
}

QmmCode CreateStream(void* backend, void** stream, QmmError* error) {
  return Answer(error, [&]() -> absl::Status {
    auto exported = std::make_unique<ExportedStream>();
    QMM_ASSIGN_OR_RETURN(exported->stream, BackendOf(backend).CreateStream());
    *stream = exported.release();
    return absl::OkStatus();
  });
}

void DestroyStream(void* stream) noexcept { delete static_cast<ExportedStream*>(stream); }

void* NativeStream(void* stream) noexcept { return StreamOf(stream).native_handle(); }

QmmCode Synchronize(void* stream, QmmError* error) {
  return Answer(error, [&] { return StreamOf(stream).Synchronize(); });
}

QmmCode Copy(void* stream, QmmBuffer to, QmmBuffer from, int64_t bytes, QmmError* error) {
  return Answer(error, [&] { return StreamOf(stream).Copy(FromC(to), FromC(from), bytes); });
}

QmmCode Quantize(void* stream, const QmmQuantizeSegment* const* given, size_t count,
                 QmmError* error) {
  return Answer(error, [&] {
    auto& segments = static_cast<ExportedStream*>(stream)->quantize_segments;
    ReadSegments(given, count, segments);
    return StreamOf(stream).Quantize(segments);
  });
}

QmmCode Dequantize(void* stream, const QmmMatrix* input, const QmmMatrix* output, QmmError* error) {
  return Answer(error, [&] { return StreamOf(stream).Dequantize(FromC(*input), FromC(*output)); });
}

QmmCode PackWeights(void* stream, const QmmWeightsSource* given, void** weights,
                    int64_t* device_bytes, QmmError* error) {
  return Answer(error, [&]() -> absl::Status {
    const WeightsSource source = {FromC(given->matrix), FromC(given->bias), given->transient != 0};
    QMM_ASSIGN_OR_RETURN(std::unique_ptr<Weights> packed, StreamOf(stream).PackWeights(source));
    *device_bytes = packed->device_bytes();
    *weights = packed.release();
    return absl::OkStatus();
  });
}

void DestroyWeights(void* /*backend*/, void* weights) noexcept {
  delete static_cast<Weights*>(weights);
}

QmmCode Gemm(void* stream, const QmmGemmBatch* batch, QmmError* error) {
  return Answer(error, [&] {
    auto& segments = static_cast<ExportedStream*>(stream)->gemm_segments;
    ReadSegments(batch->segments, batch->segment_count, segments);
    return StreamOf(stream).Gemm({.weights = static_cast<const Weights*>(batch->weights),
                                  .segments = segments,
                                  .same_activations = batch->same_activations != 0});
  });
}

QmmCode PrepareLayer(void* stream, const QmmLayerSource* given, void** layer, QmmError* error) {
  return Answer(error, [&]() -> absl::Status {
    const auto convert = [](const QmmExpertMatrix& matrix) {
      return ExpertMatrix{static_cast<const Weights*>(matrix.weights),
                          FromC(abi::Widen(matrix.activations))};
    };
    std::vector<Expert> experts;
    for (const auto& [gate, up, down] : std::span(given->experts, given->expert_count)) {
      experts.push_back({convert(gate), convert(up), convert(down)});
    }
    const LayerSource source = {.formula = {.activation = Activation{given->activation},
                                            .gate_packing = GatePacking{given->gate_packing},
                                            .alpha = given->alpha,
                                            .limit = given->limit,
                                            .up_offset = given->up_offset,
                                            .weight_inputs = given->weight_inputs != 0},
                                .input_cols = given->input_cols,
                                .hidden_cols = given->hidden_cols,
                                .output_cols = given->output_cols,
                                .up_pair = FromC(given->up_pair),
                                .down_pair = FromC(given->down_pair),
                                .routed = given->routed != 0,
                                .first_expert = given->first_expert,
                                .experts = experts};
    QMM_ASSIGN_OR_RETURN(std::unique_ptr<Layer> prepared, StreamOf(stream).PrepareLayer(source));
    *layer = prepared.release();
    return absl::OkStatus();
  });
}

void DestroyLayer(void* /*backend*/, void* layer) noexcept { delete static_cast<Layer*>(layer); }

QmmCode FeedForward(void* stream, const QmmFeedForwardBatch* batch, QmmError* error) {
  return Answer(error, [&] {
    auto& segments = static_cast<ExportedStream*>(stream)->feed_forward_segments;
    ReadSegments(batch->segments, batch->segment_count, segments);
    return StreamOf(stream).FeedForward({static_cast<const Layer*>(batch->layer), segments});
  });
}

QmmCode ReorderScales(void* stream, const QmmScaleReordering* given, QmmError* error) {
  return Answer(error, [&] {
    return StreamOf(stream).ReorderScales(
        {FromC(given->to), FromC(given->from), given->rows, given->cols, given->to_swizzled != 0});
  });
}

QmmBackendApi MakeApi(const char* name, BackendFactory factory) {
  exported_factory = factory;
  return {.struct_size = sizeof(QmmBackendApi),
          .name = name,
          .create = Create,
          .destroy = Destroy,
          .describe = Describe,
          .free_bytes = FreeBytes,
          .allocate = Allocate,
          .deallocate = Deallocate,
          .pin = Pin,
          .unpin = Unpin,
          .export_device_memory = ExportDeviceMemory,
          .create_stream = CreateStream,
          .destroy_stream = DestroyStream,
          .native_stream = NativeStream,
          .synchronize = Synchronize,
          .copy = Copy,
          .quantize = Quantize,
          .dequantize = Dequantize,
          .pack_weights = PackWeights,
          .destroy_weights = DestroyWeights,
          .gemm = Gemm,
          .prepare_layer = PrepareLayer,
          .destroy_layer = DestroyLayer,
          .feed_forward = FeedForward,
          .reorder_scales = ReorderScales,
          .scratch_bytes = ScratchBytes};
}

}  // namespace

const QmmPluginInfo* ExportBackend(const char* name, BackendFactory factory,
                                   const char* const* argument_keys) {
  static const QmmBackendApi api = MakeApi(name, factory);
  static const QmmBackendApi* const backends[] = {&api};
  static const QmmPluginInfo info = {.struct_size = sizeof(QmmPluginInfo),
                                     .abi_version = QMM_ABI_VERSION,
                                     .name = name,
                                     .version = BuildRelease(),
                                     .qmm_release = BuildRelease(),
                                     .qmm_commit = BuildCommit(),
                                     .argument_keys = argument_keys,
                                     .backends = backends,
                                     .backend_count = 1};
  return &info;
}

}  // namespace qmm
