#include "client/src/request_writer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "client/src/region.h"
#include "qmm/v1/qmm.pb.h"

namespace qmm::client {
namespace {

// A shape seen as a matrix. A shape that the server will refuse has no rows.
struct AsMatrix {
  explicit AsMatrix(const Shape& shape) {
    if (shape.empty() || CountElements(shape).value_or(0) == 0) return;
    cols = shape.back();
    rows = *CountElements(shape) / cols;
  }

  int64_t rows = 0;
  int64_t cols = 0;
};

// An operand's shape and its main bytes; both empty for resident weights.
std::pair<Shape, Bytes> Contents(const Operand& operand) {
  if (const auto* dense = std::get_if<Tensor>(&operand.source)) {
    return {dense->shape, dense->values};
  }
  if (const auto* quantized = std::get_if<QuantizedTensor>(&operand.source)) {
    return {quantized->shape, quantized->codes};
  }
  return {};
}

size_t DenseBytes(DType dtype, const Shape& shape) {
  return CountElements(shape).value_or(0) * SizeOf(dtype);
}

}  // namespace

std::optional<int64_t> CountElements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count) || count > kMaxElements) {
      return std::nullopt;
    }
  }
  return count;
}

Message RequestWriter::Write(const Request& request, Priority priority) {
  constexpr int kPriorityFields[] = {
      v1::QuantizeRequest::kPriorityFieldNumber, v1::DequantizeRequest::kPriorityFieldNumber,
      v1::ScaledGemmRequest::kPriorityFieldNumber, v1::MultiGemmRequest::kPriorityFieldNumber,
      v1::RunOpRequest::kPriorityFieldNumber};
  std::visit([this](const auto& typed) { Fields(typed); }, request);
  if (priority != Priority::kNormal) out_.Varint(kPriorityFields[request.index()], priority);
  return std::move(out_).Finish();
}

Message RequestWriter::WriteUploadHeader(const PutWeightsRequest& request) {
  using Wire = v1::PutWeightsRequest;
  omit_bytes_ = true;
  out_.String(Wire::kNameFieldNumber, request.name);
  Field(Wire::kWeightsFieldNumber, request.weights);
  if (request.bias) Field(Wire::kBiasFieldNumber, *request.bias);
  out_.Varint(Wire::kReplaceFieldNumber, request.replace);
  Field(Wire::kActivationsFieldNumber, request.activations);
  return std::move(out_).Finish();
}

Message RequestWriter::WriteUploadChunk(UploadPart part, const Bytes& chunk) {
  const auto values = [&] { BufferField(v1::Tensor::kValuesFieldNumber, chunk); };
  const auto quantized = [&] {
    BufferField(part == UploadPart::kCodes ? v1::QuantizedTensor::kCodesFieldNumber
                                           : v1::QuantizedTensor::kScalesFieldNumber,
                chunk);
  };
  if (part == UploadPart::kBias) {
    out_.Nested(v1::PutWeightsRequest::kBiasFieldNumber, values);
  } else {
    out_.Nested(v1::PutWeightsRequest::kWeightsFieldNumber, [&] {
      if (part == UploadPart::kValues) return out_.Nested(v1::Operand::kDenseFieldNumber, values);
      out_.Nested(v1::Operand::kQuantizedFieldNumber, quantized);
    });
  }
  return std::move(out_).Finish();
}

void RequestWriter::Fields(const QuantizeRequest& request) {
  using Wire = v1::QuantizeRequest;
  const Tensor& input = request.input;
  Field(Wire::kInputFieldNumber, input);
  Field(Wire::kOptionsFieldNumber, request.options);
  if (request.scale_layout != ScaleLayout::kRowMajor) {
    out_.Varint(Wire::kScaleLayoutFieldNumber, request.scale_layout);
  }
  if (request.fake) {
    out_.Varint(Wire::kFakeFieldNumber, true);
    return OutputField(Wire::kOutputFieldNumber, request.output, input.values,
                       DenseBytes(input.dtype, input.shape));
  }
  const Format format = request.options.format;
  const AsMatrix extent(input.shape);
  const int64_t scale_bytes =
      request.scale_layout == ScaleLayout::kRowMajor
          ? ScaleBytes(format, extent.rows, extent.cols)
          : RoundUp(extent.rows, 128) * RoundUp(ScaleCols(format, extent.cols), 4);
  OutputField(Wire::kOutputFieldNumber, request.output, input.values,
              CodeBytes(format, extent.rows, extent.cols));
  OutputField(Wire::kScalesOutputFieldNumber, request.scales_output, input.values, scale_bytes);
}

void RequestWriter::Fields(const DequantizeRequest& request) {
  using Wire = v1::DequantizeRequest;
  Field(Wire::kInputFieldNumber, request.input);
  out_.Varint(Wire::kOutputDtypeFieldNumber, request.output_dtype);
  OutputField(Wire::kOutputFieldNumber, request.output, request.input.codes,
              DenseBytes(request.output_dtype, request.input.shape));
}

void RequestWriter::Fields(const ScaledGemmRequest& request, const Operand& shared_a) {
  using Wire = v1::ScaledGemmRequest;
  Field(Wire::kAFieldNumber, request.a);
  Field(Wire::kBFieldNumber, request.b);
  if (request.bias) Field(Wire::kBiasFieldNumber, *request.bias);
  out_.Varint(Wire::kOutputDtypeFieldNumber, request.output_dtype);

  const bool own_a = !std::holds_alternative<std::monostate>(request.a.source);
  const auto [a_shape, a_bytes] = Contents(own_a ? request.a : shared_a);
  size_t size = 0;
  if (InRegion(a_bytes) && !InRegion(request.output)) {
    const auto* resident = std::get_if<WeightsRef>(&request.b.source);
    const int64_t n = resident ? RowsOf(*resident) : AsMatrix(Contents(request.b).first).rows;
    size = DenseBytes(request.output_dtype, {AsMatrix(a_shape).rows, n});
  }
  OutputField(Wire::kOutputFieldNumber, request.output, a_bytes, size);
}

void RequestWriter::Fields(const MultiGemmRequest& request) {
  using Wire = v1::MultiGemmRequest;
  Field(Wire::kSharedAFieldNumber, request.shared_a);
  for (const ScaledGemmRequest& product : request.products) {
    out_.Nested(Wire::kProductsFieldNumber, [&] { Fields(product, request.shared_a); });
  }
}

void RequestWriter::Fields(const RunOpRequest& request) {
  using Wire = v1::RunOpRequest;
  out_.String(Wire::kNameFieldNumber, request.name);
  for (const Tensor& input : request.inputs) Field(Wire::kInputsFieldNumber, input);
  const auto map_entry = [this](int field, const std::string& key, const std::string& value) {
    out_.Nested(field, [&] {
      out_.String(1, key);
      out_.String(2, value);
    });
  };
  std::map<std::string, std::string> digests;  // any argument may be the name of weights
  for (const auto& [key, value] : request.arguments) {
    map_entry(Wire::kArgumentsFieldNumber, key, value);
    digests.try_emplace(value);
  }
  for (const WeightsRef& weights : request.weights) digests[weights.name] = weights.digest;
  for (const auto& [name, given] : digests) {
    const std::string digest = DigestOf({name, given});
    if (!digest.empty()) map_entry(Wire::kWeightsDigestsFieldNumber, name, digest);
  }
  // The server takes a slice for every output or for none.
  const bool in_place =
      std::ranges::all_of(request.outputs, [&](const Bytes& bytes) { return InRegion(bytes); });
  for (const Bytes& output : request.outputs) {
    const Bytes slice = PlaceOutput(output, {}, 0);
    if (in_place && Region::Of(slice) != nullptr) SliceField(Wire::kOutputsFieldNumber, slice);
  }
}

void RequestWriter::Field(int field, const Operand& operand) {
  using Wire = v1::Operand;
  if (std::holds_alternative<std::monostate>(operand.source) &&
      operand.quantize == QuantizeOptions{} && !operand.quantize_as_stored) {
    return;
  }
  out_.Nested(field, [&] {
    if (const auto* dense = std::get_if<Tensor>(&operand.source)) {
      Field(Wire::kDenseFieldNumber, *dense);
    } else if (const auto* quantized = std::get_if<QuantizedTensor>(&operand.source)) {
      Field(Wire::kQuantizedFieldNumber, *quantized);
    } else if (const auto* resident = std::get_if<WeightsRef>(&operand.source)) {
      out_.String(Wire::kWeightsFieldNumber, resident->name);
      out_.String(Wire::kWeightsDigestFieldNumber, DigestOf(*resident));
    }
    Field(Wire::kQuantizeFieldNumber, operand.quantize);
    if (operand.quantize_as_stored) out_.Varint(Wire::kQuantizeAsStoredFieldNumber, true);
  });
}

void RequestWriter::Field(int field, const Tensor& tensor) {
  using Wire = v1::Tensor;
  out_.Nested(field, [&] {
    out_.Varint(Wire::kDtypeFieldNumber, tensor.dtype);
    for (const int64_t extent : tensor.shape) out_.Varint(Wire::kShapeFieldNumber, extent);
    BufferField(Wire::kValuesFieldNumber, tensor.values);
  });
}

void RequestWriter::Field(int field, const QuantizedTensor& tensor) {
  using Wire = v1::QuantizedTensor;
  out_.Nested(field, [&] {
    out_.Varint(Wire::kFormatFieldNumber, tensor.format);
    for (const int64_t extent : tensor.shape) out_.Varint(Wire::kShapeFieldNumber, extent);
    BufferField(Wire::kCodesFieldNumber, tensor.codes);
    BufferField(Wire::kScalesFieldNumber, tensor.scales);
    if (tensor.global_scale) out_.Float(Wire::kGlobalScaleFieldNumber, *tensor.global_scale);
    if (tensor.scale_layout != ScaleLayout::kRowMajor) {
      out_.Varint(Wire::kScaleLayoutFieldNumber, tensor.scale_layout);
    }
  });
}

void RequestWriter::Field(int field, const QuantizeOptions& options) {
  using Wire = v1::QuantizeOptions;
  if (options == QuantizeOptions{}) return;
  out_.Nested(field, [&] {
    out_.Varint(Wire::kFormatFieldNumber, options.format);
    if (options.static_scale) out_.Float(Wire::kStaticScaleFieldNumber, *options.static_scale);
    if (options.amax_limit) out_.Float(Wire::kAmaxLimitFieldNumber, *options.amax_limit);
    if (options.mx_scale_rule) out_.Varint(Wire::kMxScaleRuleFieldNumber, *options.mx_scale_rule);
    if (options.stochastic_seed) {
      out_.Varint(Wire::kStochasticSeedFieldNumber, *options.stochastic_seed);
    }
  });
}

void RequestWriter::BufferField(int field, const Bytes& bytes) {
  const Placed placed = omit_bytes_ ? Placed{} : PlaceInput(bytes);
  out_.Nested(field, [&] {
    if (placed.in_region) return SliceField(v1::Buffer::kSliceFieldNumber, placed.bytes);
    out_.Data(v1::Buffer::kDataFieldNumber, placed.bytes);
  });
}

void RequestWriter::SliceField(int field, const Bytes& bytes) {
  using Wire = v1::RegionSlice;
  const Region& region = *Region::Of(bytes);
  out_.Nested(field, [&] {
    out_.String(Wire::kRegionFieldNumber, region.handle());
    out_.Varint(Wire::kOffsetFieldNumber, region.OffsetOf(bytes));
    out_.Varint(Wire::kSizeFieldNumber, bytes.size());
  });
}

void RequestWriter::OutputField(int field, const Bytes& given, const Bytes& source, size_t size) {
  const Bytes slice = PlaceOutput(given, source, size);
  if (!slice.empty()) SliceField(field, slice);
}

}  // namespace qmm::client
