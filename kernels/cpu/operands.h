// Rows of activations in the form that the GEMM kernels read.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/weights.h"
#include "kernels/formats/matrix.h"

namespace qmm::cpu {

// The rows may come from different matrices. Their one-byte block scales are multiplied in, which
// is exact. Memory is ordered by chunk and then by row. Threads may store different rows at once.
class Operands {
 public:
  explicit Operands(const Kernels& kernels) : kernels_(kernels) {}

  // Makes room for `rows` rows, in the form for these weights. Throws std::bad_alloc.
  void Reset(int64_t rows, const PackedWeights& weights);
  // Fills `row` from row `index` of `a`. A dense row is rounded to BF16.
  void Store(int64_t row, const Matrix& a, int64_t index);

  int64_t rows() const { return rows_.size(); }
  // Differs after every Reset, of these operands or of any others. Never zero.
  uint64_t generation() const { return generation_; }
  // The row, tensor or global scale, which applies after the sum.
  float scale(int64_t row) const { return rows_[row].scale; }
  // False for a finite row with a value or a block scale outside the range of InSafeRange.
  bool in_safe_range(int64_t row) const { return rows_[row].in_safe_range; }

  float* words(int64_t chunk, int64_t row) const {
    return words_.as<float>() + (chunk * rows() + row) * row_words();
  }
  float* block_scales(int64_t chunk, int64_t row) const {
    return block_scales_.as<float>() + chunk * rows() + row;
  }

 private:
  struct Row {
    float scale;
    bool in_safe_range;
  };

  int row_words() const { return kChunk / kernels_.gemm.operands_per_word; }

  const Kernels& kernels_;
  uint64_t generation_ = 0;
  int64_t chunks_ = 0;
  const EncodingKernels* encoding_ = nullptr;
  std::vector<Row> rows_;
  ScratchBuffer words_;
  ScratchBuffer block_scales_;
};

}  // namespace qmm::cpu
