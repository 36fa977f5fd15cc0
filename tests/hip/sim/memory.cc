#include "tests/hip/sim/memory.h"

#include <algorithm>
#include <map>
#include <mutex>

namespace qmm::sim {
namespace {

struct Mappings {
  std::mutex mutex;
  std::map<uintptr_t, int64_t> sizes;
};

// Never destroyed, since a back end may be freed after this file's statics.
Mappings& TheMappings() {
  static auto* const mappings = new Mappings;
  return *mappings;
}

}  // namespace

void MapMemory(const void* data, int64_t bytes) {
  const std::lock_guard lock(TheMappings().mutex);
  TheMappings().sizes[reinterpret_cast<uintptr_t>(data)] = bytes;
}

void UnmapMemory(const void* data) {
  const std::lock_guard lock(TheMappings().mutex);
  TheMappings().sizes.erase(reinterpret_cast<uintptr_t>(data));
}

int64_t MappedBytes() {
  const std::lock_guard lock(TheMappings().mutex);
  int64_t total = 0;
  for (const auto& [start, bytes] : TheMappings().sizes) total += bytes;
  return total;
}

AddressSpace::AddressSpace() {
  const std::lock_guard lock(TheMappings().mutex);
  for (const auto& [start, bytes] : TheMappings().sizes) ranges_.push_back({start, start + bytes});
}

bool AddressSpace::Find(uintptr_t start, int bytes) {
  const auto range = std::partition_point(ranges_.begin(), ranges_.end(),
                                          [&](const Range& r) { return r.end <= start; });
  if (range == ranges_.end() || start < range->start || start + bytes > range->end) return false;
  recent_ = *range;
  return true;
}

}  // namespace qmm::sim
