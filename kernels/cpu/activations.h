// Turns the segments of a batch into operands for the GEMM kernels.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quantize.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/plugin/backend.h"

namespace qmm::cpu {

// The operands of a wave: some of a batch's rows, whichever segments they come from. One-byte block
// scales are folded in, which is exact. Chunks come first and rows second, as the kernels read.
class Activations {
 public:
  struct Row {
    const GemmSegment* segment;  // its `a` is quantized if the request asked for that
    int64_t index;               // within the segment
    float scale = 1.0f;          // applied after the sum
    bool tame = true;            // if not, its operands mean nothing
  };

  Activations(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), quantizer_(kernels.convert, pool) {}

  // Quantizes the dense segments that ask for it. Their buffers must stay until the last wave.
  void Start(std::span<const GemmSegment> segments);
  // Prepares the next wave, or returns false after the last.
  bool NextWave(float gain);

  std::span<const Row> rows() const { return rows_; }
  const float* words(int64_t chunk, int64_t row) const { return WordsAt(chunk, row); }
  const float* block_scales(int64_t chunk, int64_t row) const { return ScalesAt(chunk, row); }

 private:
  int row_words() const { return kChunk / kernels_.gemm.operands_per_word; }
  float* WordsAt(int64_t chunk, int64_t row) const {
    return words_.as<float>() + (chunk * rows_.size() + row) * row_words();
  }
  float* ScalesAt(int64_t chunk, int64_t row) const {
    return block_scales_.as<float>() + chunk * rows_.size() + row;
  }

  void Prepare(int64_t row, float gain);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Quantizer quantizer_;

  std::vector<GemmSegment> segments_;
  std::vector<QuantizeSegment> to_quantize_;
  std::vector<QuantizeStats> stats_;
  AlignedBuffer quantized_;

  size_t next_segment_ = 0;
  int64_t next_row_ = 0;
  std::vector<Row> rows_;
  AlignedBuffer words_;
  AlignedBuffer block_scales_;
};

}  // namespace qmm::cpu
