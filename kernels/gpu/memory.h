// Owners of device and pinned memory that allocate only while the load is still growing.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/range_allocator.h"
#include "kernels/base/scratch_tally.h"
#include "kernels/formats/matrix.h"

namespace qmm::gpu {

inline constexpr int64_t kAllocationAlignment = 256;

// Refuses a matrix so thin that padding it to whole tiles would take far more than its own size.
absl::Status CheckPadding(int64_t padded_bytes, const Matrix& matrix);

class Allocation {
 public:
  static absl::StatusOr<Allocation> Create(Memory memory, int64_t bytes);

  char* data() const { return data_.get(); }
  int64_t bytes() const { return bytes_; }

 private:
  struct Free {
    void operator()(char* data) const;
    Memory memory;
  };

  Allocation(Buffer buffer, int64_t bytes)
      : data_(static_cast<char*>(buffer.data), Free{buffer.memory}), bytes_(bytes) {}

  std::unique_ptr<char, Free> data_;
  int64_t bytes_;
};

// One stream's scratch memory, handed out in order and taken back all at once.
class Arena {
 public:
  explicit Arena(Memory memory) : memory_(memory) {}

  template <typename T = char>
  absl::StatusOr<T*> Take(int64_t count) {
    const absl::StatusOr<void*> data = TakeBytes(count * sizeof(T));
    if (!data.ok()) return data.status();
    return static_cast<T*>(*data);
  }

  // Lets later work on the same stream reuse everything.
  void Rewind();

  // Joins the pieces that growth left, or lets go of a size too rare to keep. The stream must be
  // idle. Returns whether the contents are gone.
  bool Tidy();

 private:
  absl::StatusOr<void*> TakeBytes(int64_t bytes);
  void Count();

  Memory memory_;
  std::vector<Allocation> chunks_;
  ScratchTally tally_;
  size_t current_ = 0;  // the chunk being handed out
  int64_t offset_ = 0;  // within it
  int64_t taken_ = 0;   // since Rewind
  int64_t peak_ = 0;    // of taken_
};

// The device memory of weights. A block goes back here when its last owner lets go, which must
// happen before this is destroyed. Thread-safe.
class WeightsMemory {
 public:
  using Block = std::shared_ptr<char>;

  // Resident weights share slabs, since the runtime rounds each allocation up to whole 2 MiB pages.
  absl::StatusOr<Block> TakeResident(int64_t bytes);
  // For weights that live for one call. Their blocks are kept for later calls.
  absl::StatusOr<Block> TakeTransient(int64_t bytes);

 private:
  struct Slab {
    Allocation memory;
    RangeAllocator ranges;
  };

  void ReturnResident(std::list<Slab>::iterator slab, int64_t offset, int64_t bytes);
  void ReturnTransient(Allocation block);

  std::mutex mutex_;       // guards the rest
  std::list<Slab> slabs_;  // the newest first
  int64_t slab_bytes_ = 0;
  std::multimap<int64_t, Allocation> idle_;  // transient blocks, by size
  int64_t idle_bytes_ = 0;
};

}  // namespace qmm::gpu
