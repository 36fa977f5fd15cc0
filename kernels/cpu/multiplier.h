// Runs the tasks of a grouped matrix product.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/operands.h"
#include "kernels/cpu/tasks.h"
#include "kernels/cpu/weights.h"

namespace qmm::cpu {

// Where the products of one operand row go.
struct OutputRow {
  uint8_t* values;
  DType dtype;
  const Matrix* bias = nullptr;  // takes the place of the weights' own
};

// Keeps working memory for each thread of a pool, so it is for one of the pool's callers at a time.
class Multiplier {
 public:
  Multiplier(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {}

  // Comes before any task. Throws std::bad_alloc.
  void Reserve();
  // `outputs` has an entry for each row of `operands`.
  void RunTask(const Operands& operands, const Task& task, std::span<const OutputRow> outputs,
               int thread) const;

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
  const int threads_;
  ScratchBuffer workspaces_;  // one for each thread
};

}  // namespace qmm::cpu
