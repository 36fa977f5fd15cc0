#include "kernels/gpu/memory.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/runtime.h"

namespace qmm::gpu {
namespace {

constexpr int64_t kPageBytes = int64_t{2} << 20;
constexpr int64_t kLargestSlab = int64_t{64} << 20;
constexpr int64_t kSmallestChunk = int64_t{1} << 20;
// What an arena or a pool keeps at most while idle.
constexpr int64_t kMostKept = int64_t{1} << 30;

int64_t SizeClass(int64_t bytes) {
  if (bytes > kMostKept) return bytes;
  return std::bit_ceil(static_cast<uint64_t>(std::max(bytes, kSmallestChunk)));
}

}  // namespace

absl::Status CheckPadding(int64_t padded_bytes, const Matrix& matrix) {
  if (padded_bytes <= std::max(kMostKept, 8 * matrix.value_bytes())) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("a ", matrix.rows, "x", matrix.cols, " operand would take ", padded_bytes,
                   " bytes once padded to whole tiles; the limit is 1 GiB or 8 times its size"));
}

absl::StatusOr<Allocation> Allocation::Create(Memory memory, int64_t bytes) {
  QMM_ASSIGN_OR_RETURN(const Buffer buffer, runtime::Allocate(memory, bytes));
  return Allocation(buffer, bytes);
}

void Allocation::Free::operator()(char* data) const { runtime::Free({data, memory}); }

absl::StatusOr<void*> Arena::TakeBytes(int64_t bytes) {
  bytes = RoundUp(bytes, kAllocationAlignment);
  while (current_ < chunks_.size() && offset_ + bytes > chunks_[current_].bytes()) {
    ++current_;
    offset_ = 0;
  }
  if (current_ == chunks_.size()) {
    const int64_t size = SizeClass(std::max(bytes, std::min(taken_, kMostKept)));
    QMM_ASSIGN_OR_RETURN(Allocation chunk, Allocation::Create(memory_, size));
    chunks_.push_back(std::move(chunk));
    Count();
  }
  taken_ += bytes;
  peak_ = std::max(peak_, taken_);
  return chunks_[current_].data() + std::exchange(offset_, offset_ + bytes);
}

void Arena::Rewind() {
  current_ = 0;
  offset_ = taken_ = 0;
}

bool Arena::Tidy() {
  if (chunks_.size() <= 1 && peak_ <= kMostKept) return false;
  Rewind();
  chunks_.clear();
  if (peak_ > kMostKept) {
    peak_ = 0;
  } else if (auto joined = Allocation::Create(memory_, SizeClass(peak_)); joined.ok()) {
    chunks_.push_back(*std::move(joined));
  }
  Count();
  return true;
}

void Arena::Count() {
  int64_t bytes = 0;
  for (const Allocation& chunk : chunks_) bytes += chunk.bytes();
  tally_.Set(bytes);
}

absl::StatusOr<WeightsMemory::Block> WeightsMemory::TakeResident(int64_t bytes) {
  bytes = RoundUp(bytes, kAllocationAlignment);
  const std::lock_guard lock(mutex_);
  std::optional<int64_t> offset;
  auto slab = slabs_.begin();
  while (slab != slabs_.end() && !(offset = slab->ranges.Allocate(bytes))) ++slab;
  if (!offset) {
    // A new slab adds a sixteenth to what is held, as a whole number of matrices like this one.
    int64_t size = std::max(bytes, std::min(slab_bytes_ / 16, kLargestSlab) / bytes * bytes);
    if (size > kPageBytes / 2) size = RoundUp(size, kPageBytes);
    absl::StatusOr<Allocation> memory = Allocation::Create(Memory::kDevice, size);
    if (absl::IsResourceExhausted(memory.status())) {
      memory = Allocation::Create(Memory::kDevice, size = bytes);
    }
    QMM_RETURN_IF_ERROR(memory.status());
    slab = slabs_.insert(slabs_.begin(), {*std::move(memory), RangeAllocator(size)});
    slab_bytes_ += size;
    offset = slab->ranges.Allocate(bytes);
  }
  return Block(slab->memory.data() + *offset,
               [this, slab, offset, bytes](char*) { ReturnResident(slab, *offset, bytes); });
}

void WeightsMemory::ReturnResident(std::list<Slab>::iterator slab, int64_t offset, int64_t bytes) {
  std::list<Slab> unused;  // freed after the lock is released
  const std::lock_guard lock(mutex_);
  slab->ranges.Free(offset, bytes);
  if (!slab->ranges.unused()) return;
  slab_bytes_ -= slab->ranges.size();
  unused.splice(unused.end(), slabs_, slab);
}

absl::StatusOr<WeightsMemory::Block> WeightsMemory::TakeTransient(int64_t bytes) {
  bytes = SizeClass(bytes);
  const auto lend = [this](Allocation block) {
    char* const data = block.data();
    return Block(data, [this, block = std::move(block)](char*) mutable {
      ReturnTransient(std::move(block));
    });
  };
  {
    const std::lock_guard lock(mutex_);
    if (auto node = idle_.extract(bytes)) {
      idle_bytes_ -= bytes;
      return lend(std::move(node.mapped()));
    }
  }
  QMM_ASSIGN_OR_RETURN(Allocation block, Allocation::Create(Memory::kDevice, bytes));
  return lend(std::move(block));
}

void WeightsMemory::ReturnTransient(Allocation block) {
  const int64_t bytes = block.bytes();
  if (bytes > kMostKept) return;
  std::vector<Allocation> evicted;  // freed after the lock is released
  const std::lock_guard lock(mutex_);
  while (idle_bytes_ + bytes > kMostKept) {
    evicted.push_back(std::move(idle_.extract(std::prev(idle_.end())).mapped()));
    idle_bytes_ -= evicted.back().bytes();
  }
  idle_bytes_ += bytes;
  idle_.emplace(bytes, std::move(block));
}

}  // namespace qmm::gpu
