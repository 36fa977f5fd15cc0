// Tensors as the client takes and returns them: a type, a shape and a view of bytes. Copying one
// never copies its bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "qmm/format.h"

namespace qmm {
namespace client {
class Region;
}

enum class Placement {
  kPrivate,  // this process's memory; travels inside messages
  kShared,   // host memory that the server maps too
  kDevice,   // the server's GPU memory, mapped here; data() is a device pointer
};

// A range of little-endian bytes, and perhaps a share in what keeps them alive.
class Bytes {
 public:
  Bytes() = default;

  // A view of memory that stays the caller's. A call reads it only until the function returns,
  // even an asynchronous one. That costs a copy, since gRPC may hold a message past its deadline.
  static Bytes Borrow(const void* data, size_t size) { return {data, size, nullptr}; }
  template <std::ranges::contiguous_range Range>
  static Bytes Borrow(const Range& range) {
    return Borrow(std::data(range), std::size(range) * sizeof(*std::data(range)));
  }

  // A view of memory that `owner` keeps alive. This and the rest are sent without a copy, so leave
  // the bytes unchanged until the call has ended.
  static Bytes Share(const void* data, size_t size, std::shared_ptr<const void> owner) {
    return {data, size, std::move(owner)};
  }

  // Takes over a vector or a string.
  template <std::ranges::contiguous_range Container>
  static Bytes Adopt(Container container) {
    auto owner = std::make_shared<Container>(std::move(container));
    const Bytes view = Borrow(*owner);
    return Share(view.data(), view.size(), std::move(owner));
  }

  // Private memory, not cleared. Client::Allocate gives the other placements.
  static Bytes Allocate(size_t size);

  // Write through these only if the memory behind them is writable.
  std::byte* data() const { return data_; }
  template <typename T>
  std::span<T> as() const {
    return {reinterpret_cast<T*>(data_), size_ / sizeof(T)};
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool borrowed() const { return owner_ == nullptr; }
  Placement placement() const;

  // At most `size` bytes from `offset` on, in the same memory.
  Bytes Slice(size_t offset, size_t size) const;

 private:
  friend class client::Region;

  Bytes(const void* data, size_t size, std::shared_ptr<const void> owner)
      : data_(static_cast<std::byte*>(const_cast<void*>(data))),
        size_(size),
        owner_(std::move(owner)) {}

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  std::shared_ptr<const void> owner_;
  client::Region* region_ = nullptr;  // kept alive by owner_
};

// Copies between ranges of one size and any placements. The bytes are in place when it returns.
absl::Status CopyBytes(const Bytes& to, const Bytes& from);

using Shape = std::vector<int64_t>;

// Row-major, of rank 1 or more. Every dimension but the last counts as rows.
struct Tensor {
  DType dtype = DType::kBF16;
  Shape shape;
  Bytes values;
};

enum class ScaleLayout : uint32_t {
  kRowMajor = 1,
  kSwizzled128x4 = 2,  // as vLLM and cuBLAS have it; MXFP8, MXFP4 and NVFP4 only
};

struct QuantizedTensor {
  Format format = Format::kDense;
  Shape shape;   // in elements
  Bytes codes;   // E2M1: the even column in the low nibble; each row starts on a byte
  Bytes scales;  // one per block
  std::optional<float> global_scale;  // NVFP4 only, and required there
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;
};

}  // namespace qmm
