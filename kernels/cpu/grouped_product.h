// A product of rows that are sorted by expert, each with its expert's weights. A layer has two of
// these, and ScaledGemm has one with a single expert.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/multiplier.h"
#include "kernels/cpu/operands.h"
#include "kernels/cpu/signal.h"
#include "kernels/cpu/tasks.h"

namespace qmm::cpu {

// No barrier comes before or after it. The threads that reach an expert first share the work of
// storing its operand rows, and wait only for that expert's rows of the product before.
class GroupedProduct {
 public:
  using StoreRow = absl::FunctionRef<void(int64_t row)>;

  // `previous` is the product from whose outputs the operands are made, if there is one.
  GroupedProduct(const Kernels& kernels, int threads, Operands& operands,
                 const Multiplier& multiplier, GroupedProduct* previous = nullptr)
      : operands_(operands),
        multiplier_(multiplier),
        previous_(previous),
        threads_(threads),
        tasks_(kernels, threads),
        unreported_(threads) {}

  // Each expert has `matrices` neighbouring groups, of the same rows. A row takes the work of
  // converting `row_cost` elements. Throws std::bad_alloc.
  void Assign(std::span<const Group> groups, int matrices, int64_t row_cost);

  const TaskList& tasks() const { return tasks_; }
  std::span<OutputRow> outputs() { return outputs_; }

  // Some thread must have started each task of the previous product.
  void RunTask(int64_t index, int thread, StoreRow store);
  // A thread reports its finished tasks when it moves to another expert, since a line that other
  // cores write is slow to reach. After its last task it must call this.
  void Report(int thread);
  // Some thread must have started each task.
  void AwaitAll();

 private:
  struct alignas(64) Progress {
    std::atomic<int64_t> next_row;   // to store
    std::atomic<int64_t> rows_left;  // that are not yet stored
    std::atomic<int64_t> work_left;  // rows times strips
  };

  struct alignas(64) Finished {
    int64_t expert = 0;
    int64_t work = 0;
  };

  void StoreRows(const Group& group, Progress& progress, StoreRow store);

  Operands& operands_;
  const Multiplier& multiplier_;
  GroupedProduct* const previous_;
  const int threads_;

  TaskList tasks_;
  std::vector<OutputRow> outputs_;
  int matrices_ = 1;
  int64_t most_rows_at_once_ = 1;
  std::vector<Progress> experts_;
  std::vector<Finished> unreported_;  // by thread
  alignas(64) std::atomic<int64_t> experts_left_ = 0;
  alignas(64) Signal advanced_;
};

}  // namespace qmm::cpu
