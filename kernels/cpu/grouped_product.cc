#include "kernels/cpu/grouped_product.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/pieces.h"

namespace qmm::cpu {

void GroupedProduct::Assign(std::span<const Group> groups, int matrices, int64_t row_cost) {
  tasks_.Assign(groups);
  const int64_t experts = std::ssize(groups) / matrices;
  experts_left_ = experts;
  if (groups.empty()) return;

  const auto& [weights, first_row, rows, first_output_col] = groups.back();
  operands_.Reset(first_row + rows, *weights);
  outputs_.resize(first_row + rows);
  matrices_ = matrices;
  most_rows_at_once_ = RowsPerTask(row_cost);
  if (std::ssize(experts_) < experts) experts_ = std::vector<Progress>(experts);
  for (int64_t i = 0; i < experts; ++i) {
    const Group& group = groups[i * matrices];
    constexpr auto kRelaxed = std::memory_order_relaxed;
    experts_[i].next_row.store(group.first_row, kRelaxed);
    experts_[i].rows_left.store(group.rows, kRelaxed);
    experts_[i].work_left.store(matrices * group.rows * weights->strips(), kRelaxed);
  }
}

void GroupedProduct::RunTask(int64_t index, int thread, StoreRow store) {
  const Task task = tasks_[index];
  const int64_t expert = task.group_index / matrices_;
  Finished& finished = unreported_[thread];
  if (finished.expert != expert) Report(thread);
  Progress& progress = experts_[expert];
  // A thread that has done some of this expert's work knows that its rows are stored.
  if (finished.work == 0 && progress.rows_left > 0) {
    const std::span<const uint8_t> upcoming = task.FirstWeights();
    if (previous_ != nullptr) {
      const Progress& before = previous_->experts_[expert];
      previous_->advanced_.Await([&] { return before.work_left == 0; }, upcoming);
    }
    StoreRows(task.group, progress, store);
    advanced_.Await([&] { return progress.rows_left == 0; }, upcoming);
  }
  multiplier_.RunTask(operands_, task, outputs_, thread);
  finished = {expert, finished.work + task.rows * (task.end_strip - task.first_strip)};
}

void GroupedProduct::Report(int thread) {
  const auto [expert, work] = std::exchange(unreported_[thread], {});
  if (work == 0 || experts_[expert].work_left.fetch_sub(work) > work) return;
  --experts_left_;
  advanced_.Wake();
}

void GroupedProduct::StoreRows(const Group& group, Progress& progress, StoreRow store) {
  const int64_t step = std::min(most_rows_at_once_, CeilDiv(group.rows, threads_));
  const int64_t end = group.first_row + group.rows;
  for (int64_t first; (first = progress.next_row.fetch_add(step)) < end;) {
    const int64_t count = std::min(step, end - first);
    for (int64_t row = first; row < first + count; ++row) store(row);
    if (progress.rows_left.fetch_sub(count) == count) advanced_.Wake();
  }
}

void GroupedProduct::AwaitAll() {
  advanced_.Await([this] { return experts_left_ == 0; });
}

}  // namespace qmm::cpu
