// Uninitialized memory for vectors to work on.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>

#include "kernels/base/scratch_tally.h"

namespace qmm::cpu {

// Aligned to 256 bytes, on huge pages when large, and released by std::free. Throws std::bad_alloc.
void* AllocateAligned(int64_t bytes);

class AlignedBuffer {
 public:
  // Grows the buffer if it is smaller than `bytes`, which loses its contents. Throws
  // std::bad_alloc, also for more than the machine or the container has left.
  void Reserve(int64_t bytes);

  int64_t capacity() const { return data_ == nullptr ? 0 : capacity_; }

  template <typename T>
  T* as() const {
    return static_cast<T*>(data_.get());
  }

 private:
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };

  std::unique_ptr<void, Free> data_;
  int64_t capacity_ = 0;
};

// An AlignedBuffer that counts as the back end's scratch memory.
class ScratchBuffer : AlignedBuffer {
 public:
  using AlignedBuffer::as;

  void Reserve(int64_t bytes) {
    if (bytes <= capacity()) return;
    tally_.Set(0);  // as it stays if the allocation fails
    AlignedBuffer::Reserve(bytes);
    tally_.Set(bytes);
  }

 private:
  ScratchTally tally_;
};

}  // namespace qmm::cpu
