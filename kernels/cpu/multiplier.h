// Runs the tasks of a grouped matrix product in one parallel loop.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/operands.h"
#include "kernels/cpu/tasks.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/weights.h"

namespace qmm::cpu {

// Where the products of one operand row go.
struct OutputRow {
  uint8_t* values;
  DType dtype;
  const Matrix* bias = nullptr;  // takes the place of the weights' own
};

// Keeps its working memory from call to call, so it is for one thread at a time.
class Multiplier {
 public:
  Multiplier(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // `outputs` has an entry for each row of `operands`. A thread that runs out of tasks prefetches
  // its first weights of `next`, if there is such a product. Throws std::bad_alloc.
  void Run(const Operands& operands, const TaskList& tasks, std::span<const OutputRow> outputs,
           const TaskList* next = nullptr);

 private:
  struct Workspace;

  // Some operand rows times the neighbouring strips whose totals a workspace holds at once.
  struct Bundle {
    const Operands& operands;
    const PackedWeights& weights;
    int64_t first_row;
    int rows;
    int64_t first_strip;
    int strips;
  };

  void Sum(const Bundle& bundle, Workspace& workspace) const;
  void SumChunk(const Bundle& bundle, int64_t strip, int64_t chunk, Panel& panel,
                float* sums) const;
  void Write(const Bundle& bundle, Workspace& workspace, std::span<const OutputRow> outputs,
             int64_t first_output_col) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  AlignedBuffer workspaces_;  // one for each thread
};

}  // namespace qmm::cpu
