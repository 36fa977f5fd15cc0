// Reads memory on all cores and computes next to nothing, which gives the bandwidth to compare
// with.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/thread_pool.h"

namespace qmm::cpu {

class PlainRead {
 public:
  // Processors differ in how many streams of addresses, and which prefetches, serve a core best.
  struct Method {
    std::string_view name;
    uint64_t (*read)(const uint8_t* memory, int64_t bytes, int64_t task);
  };

  // Takes at least `bytes` of memory, in huge pages as weights do.
  explicit PlainRead(int64_t bytes);

  int64_t bytes() const { return bytes_; }

  // Reads all the memory once.
  void Run(const Method& method);
  // Times every method a few times, in turns.
  const Method& FindFastest();

 private:
  const int64_t bytes_;
  ThreadPool pool_;
  AlignedBuffer memory_;
};

}  // namespace qmm::cpu
