// A file's bytes, mapped read-only, so that only the parts in use take memory.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace qmm::checkpoint {

using ByteSpan = std::span<const uint8_t>;

inline ByteSpan AsBytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}
inline std::string_view AsText(ByteSpan bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Copies share one mapping, whose address never changes.
class MappedFile {
 public:
  // Follows symbolic links. Errors begin with the path.
  static absl::StatusOr<MappedFile> Open(const std::string& path);

  ByteSpan bytes() const { return {data_.get(), size_}; }

  // Returns the pages read so far to the system. The bytes stay valid and are read again on use.
  void Evict() const;

 private:
  std::shared_ptr<uint8_t> data_;
  size_t size_ = 0;
};

// `status` with "context: " before its message.
absl::Status InContext(const std::string& context, const absl::Status& status);

// A name from a file, quoted and with control characters escaped, for use in a message.
std::string Quoted(std::string_view name);

}  // namespace qmm::checkpoint
