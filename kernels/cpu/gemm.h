// ScaledGemm: every segment of a batch in one pass over the weights.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cpu/activations.h"
#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/weights.h"
#include "kernels/plugin/backend.h"

namespace qmm::cpu {

// Keeps its working memory from call to call, so it is for one thread at a time.
class Multiplier {
 public:
  Multiplier(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), activations_(kernels, pool) {}

  // Throws std::bad_alloc.
  void Run(const PackedWeights& weights, std::span<const GemmSegment> segments);

 private:
  struct Workspace;

  // Some of the wave's rows times one strip.
  struct Part {
    const PackedWeights& weights;
    int64_t strip;
    int64_t first_row;
    int rows;
  };

  void MultiplyWave(const PackedWeights& weights);
  void Sum(const Part& part, Workspace& workspace) const;
  void SumChunk(const Part& part, int64_t chunk, Workspace& workspace) const;
  void Write(const Part& part, Workspace& workspace) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  Activations activations_;
  AlignedBuffer workspaces_;  // one for each thread
};

}  // namespace qmm::cpu
