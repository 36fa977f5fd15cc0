#include "server/store/buffer_pool.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/errors.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#endif

namespace qmm::server {
namespace {

absl::Status NoRoom() {
  return ShedError({ShedReason::kBytes, kDefaultRetryAfter},
                   "waiting calls and unread replies fill --max_queued_bytes");
}

}  // namespace

BufferPool::BufferPool(Backend& backend, Memory memory, int64_t limit, int64_t chunk_bytes)
    : backend_(backend),
      memory_(memory),
      limit_(limit),
      chunk_bytes_(std::min(chunk_bytes, limit)) {}

BufferPool::~BufferPool() { FreeUnused(TimePoint::max(), /*keep_first=*/false); }

absl::StatusOr<Lease> BufferPool::Acquire(int64_t bytes, Priority priority) {
  const std::lock_guard growing(growth_mutex_);
  while (true) {  // other threads may fill a new chunk first
    QMM_ASSIGN_OR_RETURN(Lease lease, TryAcquire(bytes, priority));
    if (lease) return lease;
    QMM_RETURN_IF_ERROR(Grow(RoundUp(RoundUp(bytes, kAlignment), chunk_bytes_)));
  }
}

absl::StatusOr<Lease> BufferPool::TryAcquire(int64_t bytes, Priority priority) {
  bytes = RoundUp(bytes, kAlignment);
  if (bytes > limit_) {
    return absl::ResourceExhaustedError(absl::StrCat("the call's tensors take ", bytes,
                                                     " bytes, and --max_queued_bytes is ", limit_));
  }
  const std::lock_guard lock(mutex_);
  if (leased_ + bytes > Ceiling(limit_, bytes, priority)) return NoRoom();
  for (Chunk& chunk : chunks_) {
    const std::optional<int64_t> offset = chunk.ranges.Allocate(bytes);
    if (!offset) continue;
    leased_ += bytes;
    total_leased_ += bytes;
    SetAccessible(chunk.data + *offset, bytes, true);
    return Lease(chunk.data + *offset,
                 [this, &chunk, offset, bytes](std::byte*) { Release(chunk, *offset, bytes); });
  }
  return Lease();
}

void BufferPool::Trim(TimePoint idle_since) {
  const std::lock_guard growing(growth_mutex_);
  FreeUnused(idle_since, /*keep_first=*/true);
}

int64_t BufferPool::leased_bytes() {
  const std::lock_guard lock(mutex_);
  return leased_;
}

int64_t BufferPool::pooled_bytes() {
  const std::lock_guard lock(mutex_);
  return pooled_;
}

uint64_t BufferPool::total_leased_bytes() {
  const std::lock_guard lock(mutex_);
  return total_leased_;
}

absl::Status BufferPool::Grow(int64_t bytes) {
  const auto fits = [&] { return pooled_bytes() + bytes <= limit_ + chunk_bytes_; };
  if (!fits()) FreeUnused(TimePoint::max(), /*keep_first=*/false);
  if (!fits()) return NoRoom();
  QMM_ASSIGN_OR_RETURN(const Buffer buffer, backend_.Allocate(memory_, bytes));
  auto* const data = static_cast<std::byte*>(buffer.data);
  SetAccessible(data, bytes, false);
  const std::lock_guard lock(mutex_);
  chunks_.push_back({data, RangeAllocator(bytes), Clock::now()});
  pooled_ += bytes;
  return absl::OkStatus();
}

void BufferPool::Release(Chunk& chunk, int64_t offset, int64_t bytes) {
  SetAccessible(chunk.data + offset, bytes, false);
  const TimePoint now = Clock::now();
  const std::lock_guard lock(mutex_);
  leased_ -= bytes;
  chunk.last_used = now;
  chunk.ranges.Free(offset, bytes);
}

void BufferPool::FreeUnused(TimePoint idle_since, bool keep_first) {
  std::list<Chunk> unused;
  {
    const std::lock_guard lock(mutex_);
    for (auto next = chunks_.begin(); next != chunks_.end();) {
      const auto chunk = next++;
      const bool kept = keep_first && chunk == chunks_.begin();
      if (kept || !chunk->ranges.unused() || chunk->last_used > idle_since) continue;
      pooled_ -= chunk->ranges.size();
      unused.splice(unused.end(), chunks_, chunk);
    }
  }
  for (const Chunk& chunk : unused) {
    SetAccessible(chunk.data, chunk.ranges.size(), true);
    backend_.Free({chunk.data, memory_});
  }
}

void BufferPool::SetAccessible(std::byte* data, int64_t bytes, bool accessible) const {
  if (memory_ == Memory::kDevice) return;
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  if (!accessible) ASAN_POISON_MEMORY_REGION(data, bytes);
}

}  // namespace qmm::server
