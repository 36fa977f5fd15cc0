// A region's memory, mapped into this process.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace qmm::client {

// Unmaps when destroyed. Thread-safe.
class Mapping {
 public:
  virtual ~Mapping() = default;
  virtual std::byte* data() const = 0;

  // To or from this mapping's kind of memory; complete on return.
  virtual absl::Status Copy(void* to, const void* from, size_t size) const {
    std::memmove(to, from, size);
    return absl::OkStatus();
  }
};

// Trades a region's handle for its memory at the server's handoff socket. A leading '@' marks an
// abstract name.
absl::StatusOr<std::unique_ptr<Mapping>> MapHostRegion(const std::string& socket_name,
                                                       const std::string& handle, size_t size,
                                                       absl::Time deadline);

// Opens an IPC handle with the "cuda" driver or the "hip" runtime, loaded on first use so that
// programs run on machines with neither.
absl::StatusOr<std::unique_ptr<Mapping>> MapDeviceRegion(const std::string& runtime, int ordinal,
                                                         const std::string& ipc_handle);

}  // namespace qmm::client
