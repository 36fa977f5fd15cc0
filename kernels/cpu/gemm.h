// ScaledGemm: every segment of a batch in one pass over the weights.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/grouped_product.h"
#include "kernels/cpu/multiplier.h"
#include "kernels/cpu/operands.h"
#include "kernels/cpu/quantize.h"
#include "kernels/plugin/backend.h"

namespace qmm::cpu {

// Keeps its working memory from call to call, so it is for one thread at a time.
class GemmRunner {
 public:
  GemmRunner(const Kernels& kernels, ThreadPool& pool, Operands& operands, Multiplier& multiplier)
      : kernels_(kernels),
        pool_(pool),
        operands_(operands),
        multiplier_(multiplier),
        quantizer_(kernels.convert, pool),
        product_(kernels, pool.threads(), operands, multiplier) {}

  // Throws std::bad_alloc.
  void Run(const GemmBatch& batch);

 private:
  struct Row {
    size_t segment;
    int64_t index;  // within the segment
  };

  void QuantizeActivations(std::span<const GemmSegment> segments);
  void RunWave(const PackedWeights& weights, std::span<const GemmSegment> segments);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Operands& operands_;
  Multiplier& multiplier_;
  Quantizer quantizer_;
  GroupedProduct product_;

  // Each segment's `a`, quantized if it asked for that. The next call may use them again.
  std::vector<Matrix> activations_;
  bool activations_complete_ = false;
  std::vector<QuantizeSegment> to_quantize_;
  std::vector<QuantizeStats> stats_;
  ScratchBuffer quantized_;

  // The rows of a batch that are multiplied together, whichever segments they come from.
  std::vector<Row> wave_;
};

}  // namespace qmm::cpu
