// The memory that simulated kernels may touch. Thread-safe.
#pragma once

#include <cstdint>
#include <vector>

namespace qmm::sim {

void MapMemory(const void* data, int64_t bytes);
void UnmapMemory(const void* data);
int64_t MappedBytes();

// What was mapped when this was made.
class AddressSpace {
 public:
  AddressSpace();

  // Whether the bytes lie within one mapping.
  bool Contains(const void* data, int bytes) {
    const auto start = reinterpret_cast<uintptr_t>(data);
    return (start >= recent_.start && start + bytes <= recent_.end) || Find(start, bytes);
  }

 private:
  struct Range {
    uintptr_t start = 0;
    uintptr_t end = 0;
  };

  bool Find(uintptr_t start, int bytes);

  std::vector<Range> ranges_;  // ascending
  Range recent_;
};

}  // namespace qmm::sim
