// The tasks of a grouped matrix product: ranges of operand rows, each times its own weights.
// ScaledGemm has one group, and FeedForward has one for each expert's matrix.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiling.h"
#include "kernels/cpu/weights.h"

namespace qmm::cpu {

struct Group {
  const PackedWeights* weights;
  int64_t first_row;
  int64_t rows;
  int64_t first_output_col = 0;
};

// Some of a group's rows times some neighbouring strips of its weights.
struct Task {
  // What to prefetch while the task waits for its operands.
  std::span<const uint8_t> FirstWeights() const;

  const Group& group;
  int64_t group_index;
  int64_t first_row;
  int rows;
  int64_t first_strip;
  int64_t end_strip;
  int bundle_strips;  // how many strips go through K together
};

// The tasks of all groups are numbered in one sequence: by group, then by rows, then by strips.
class TaskList {
 public:
  TaskList(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {}

  // Throws std::bad_alloc.
  void Assign(std::span<const Group> groups);

  int64_t size() const { return tiled_.empty() ? 0 : tiled_.back().end_task; }
  Task operator[](int64_t index) const;

  // Whether all groups have so few rows that reading the weights takes most of the time. Each
  // thread should then take consecutive tasks, whose weights follow one another in memory.
  // Otherwise threads go through the same rows together, which keeps those in the shared cache.
  bool memory_bound() const { return memory_bound_; }

 private:
  struct TiledGroup {
    Group group;
    Tiling tiling;
    int64_t end_task;
  };

  const KernelShape& ShapeFor(const Group& group) const;

  const Kernels& kernels_;
  const int threads_;
  std::vector<TiledGroup> tiled_;
  bool memory_bound_ = false;
};

}  // namespace qmm::cpu
