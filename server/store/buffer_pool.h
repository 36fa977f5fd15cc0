// Pinned or device memory that calls borrow, from their arrival until their reply has been sent.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "kernels/base/range_allocator.h"
#include "kernels/plugin/backend.h"
#include "server/base/clock.h"
#include "server/base/quota.h"

namespace qmm::server {

// Bytes that return to where they came from when the last copy goes.
using Lease = std::shared_ptr<std::byte>;

// Allocating either kind of memory costs milliseconds, so leases are cut from a few large chunks.
// Thread-safe; outlives its leases.
class BufferPool {
 public:
  static constexpr int64_t kAlignment = 256;

  // Leases add up to at most `limit` bytes, and chunks to at most one chunk more.
  BufferPool(Backend& backend, Memory memory, int64_t limit,
             int64_t chunk_bytes = int64_t{32} << 20);
  ~BufferPool();

  // At least one byte, not cleared. Sheds the call if it only has to wait for other leases to end.
  // It may allocate a chunk, and so wait for the device.
  absl::StatusOr<Lease> Acquire(int64_t bytes, Priority priority = Priority::kNormal);
  // Likewise, but returns null where Acquire would allocate.
  absl::StatusOr<Lease> TryAcquire(int64_t bytes, Priority priority);

  // Frees chunks that have been unused since `idle_since`, apart from the first.
  void Trim(TimePoint idle_since);

  int64_t leased_bytes();
  int64_t pooled_bytes();
  uint64_t total_leased_bytes();  // ended leases too

 private:
  struct Chunk {
    std::byte* data;
    RangeAllocator ranges;
    TimePoint last_used;
  };

  absl::Status Grow(int64_t bytes);
  void Release(Chunk& chunk, int64_t offset, int64_t bytes);
  void FreeUnused(TimePoint idle_since, bool keep_first);
  // Has AddressSanitizer report any access to bytes that are not leased.
  void SetAccessible(std::byte* data, int64_t bytes, bool accessible) const;

  Backend& backend_;
  const Memory memory_;
  const int64_t limit_;
  const int64_t chunk_bytes_;

  std::mutex growth_mutex_;  // held around the back end's slow calls; taken before mutex_
  std::mutex mutex_;         // guards the rest
  std::list<Chunk> chunks_;
  int64_t leased_ = 0;
  int64_t pooled_ = 0;
  uint64_t total_leased_ = 0;
};

}  // namespace qmm::server
