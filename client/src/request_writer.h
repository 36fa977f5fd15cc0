// Serializes requests. Where their tensors and results go is the business of a subclass.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "client/src/dispatcher.h"
#include "client/src/wire_writer.h"
#include "qmm/client.h"

namespace qmm::client {

// In the order of Method.
using Request = std::variant<QuantizeRequest, DequantizeRequest, ScaledGemmRequest,
                             MultiGemmRequest, RunOpRequest>;

inline Method MethodOf(const Request& request) {
  return static_cast<Method>(static_cast<int>(Method::kQuantize) + request.index());
}

// No tensor is this large, and sizes computed from a smaller one cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 46;

// Absent if an extent is negative or there are too many.
std::optional<int64_t> CountElements(const Shape& shape);

class RequestWriter {
 public:
  virtual ~RequestWriter() = default;

  Message Write(const Request& request, Priority priority);

  // An upload's first message, without tensor bytes, and one of those that follow.
  enum class UploadPart { kValues, kCodes, kScales, kBias };
  Message WriteUploadHeader(const PutWeightsRequest& request);
  Message WriteUploadChunk(UploadPart part, const Bytes& chunk);

 protected:
  // What to send for an input: a range of a region for the server to read, or host bytes.
  struct Placed {
    Bytes bytes;
    bool in_region = false;
  };
  virtual Placed PlaceInput(const Bytes& bytes) { return {bytes}; }

  // The range of a region to receive the next output, or an empty one to have it inline. `source`
  // is the input that it is computed from, and `size` is 0 if it cannot be known.
  virtual Bytes PlaceOutput(const Bytes& /*given*/, const Bytes& /*source*/, size_t /*size*/) {
    return {};
  }
  virtual bool InRegion(const Bytes& /*bytes*/) const { return false; }

  virtual std::string DigestOf(const WeightsRef& weights) { return weights.digest; }
  virtual int64_t RowsOf(const WeightsRef& /*weights*/) { return 0; }

 private:
  void Fields(const QuantizeRequest& request);
  void Fields(const DequantizeRequest& request);
  void Fields(const ScaledGemmRequest& request, const Operand& shared_a = {});
  void Fields(const MultiGemmRequest& request);
  void Fields(const RunOpRequest& request);

  void Field(int field, const Operand& operand);
  void Field(int field, const Tensor& tensor);
  void Field(int field, const QuantizedTensor& tensor);
  void Field(int field, const QuantizeOptions& options);
  void BufferField(int field, const Bytes& bytes);
  void SliceField(int field, const Bytes& bytes);
  void OutputField(int field, const Bytes& given, const Bytes& source, size_t size);

  WireWriter out_;
  bool omit_bytes_ = false;
};

}  // namespace qmm::client
