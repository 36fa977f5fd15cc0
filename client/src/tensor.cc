#include "qmm/tensor.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "client/src/region.h"

namespace qmm {

Bytes Bytes::Allocate(size_t size) {
  std::shared_ptr<std::byte[]> memory(new std::byte[size]);
  const std::byte* data = memory.get();
  return {data, size, std::move(memory)};
}

Placement Bytes::placement() const {
  return region_ != nullptr ? region_->placement() : Placement::kPrivate;
}

Bytes Bytes::Slice(size_t offset, size_t size) const {
  offset = std::min(offset, size_);
  Bytes slice = *this;
  slice.data_ += offset;
  slice.size_ = std::min(size, size_ - offset);
  return slice;
}

absl::Status CopyBytes(const Bytes& to, const Bytes& from) {
  if (to.size() != from.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot copy ", from.size(), " bytes into a range of ", to.size()));
  }
  if (to.empty()) return absl::OkStatus();
  for (const Bytes* side : {&to, &from}) {
    if (side->placement() == Placement::kDevice) {
      return client::Region::Of(*side)->mapping().Copy(to.data(), from.data(), to.size());
    }
  }
  std::memmove(to.data(), from.data(), to.size());
  return absl::OkStatus();
}

}  // namespace qmm
