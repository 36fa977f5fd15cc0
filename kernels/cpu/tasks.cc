#include "kernels/cpu/tasks.h"

#include <algorithm>

namespace qmm::cpu {
namespace {

// About what a thread can read while it waits for other threads, and well within its own cache.
constexpr int64_t kFirstWeightBytes = 128 << 10;

}  // namespace

const KernelShape& TaskList::ShapeFor(const Group& group) const {
  return group.weights->uses_amx() ? kAmxShape : kernels_.gemm.shape;
}

void TaskList::Assign(std::span<const Group> groups) {
  int64_t all_rows = 0;
  for (const Group& group : groups) {
    all_rows += group.rows;
    __builtin_prefetch(group.weights);  // a token's experts are seldom in cache
  }
  int64_t tasks = 0;
  tiled_.clear();
  memory_bound_ = true;
  for (const Group& group : groups) {
    const Tiling tiling =
        ChooseTiling(group.rows, group.weights->n(), group.weights->k(), ShapeFor(group), threads_,
                     static_cast<double>(group.rows) / all_rows);
    tiled_.push_back({group, tiling, tasks += tiling.tasks()});
    memory_bound_ &= tiling.row_groups == 1 && MultipliesPacked(tiling.rows, ShapeFor(group));
  }
}

Task TaskList::operator[](int64_t index) const {
  const auto found = std::ranges::upper_bound(tiled_, index, {}, &TiledGroup::end_task);
  const auto& [group, tiling, end_task] = *found;
  index -= end_task - tiling.tasks();
  const int64_t row = index / tiling.strip_groups * tiling.rows;
  const int rows = std::min<int64_t>(tiling.rows, group.rows - row);
  const int64_t first_strip = index % tiling.strip_groups * tiling.strips;
  return {.group = group,
          .group_index = found - tiled_.begin(),
          .first_row = group.first_row + row,
          .rows = rows,
          .first_strip = first_strip,
          .end_strip = std::min(first_strip + tiling.strips, group.weights->strips()),
          .bundle_strips = StripsPerBundle(rows, ShapeFor(group))};
}

std::span<const uint8_t> Task::FirstWeights() const {
  const PackedWeights& weights = *group.weights;
  const uint8_t* first = weights.chunk(first_strip, 0);
  return {first, first + std::min(kFirstWeightBytes, weights.chunk(weights.strips(), 0) - first)};
}

}  // namespace qmm::cpu
