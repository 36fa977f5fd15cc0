#include "kernels/cpu/wide_range.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/formats/codec.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::cpu {
namespace {

using Sums = std::array<double, kMaxStripCols>;

void AddChunk(const double* a, int length, const Panel& panel, const ChunkLayout& layout,
              int operands_per_word, Sums& sums) {
  // Of two BF16 in a word, the first is in the lower half.
  const uint32_t mask = operands_per_word == 2 ? 0xFFFF0000 : 0xFFFFFFFF;
  for (int k = 0; k < length; ++k) {
    const int shift = operands_per_word == 2 && k % 2 == 0 ? 16 : 0;
    const float* words = panel.words + k / operands_per_word * layout.cols;
    const float* scales = panel.scales + k / layout.block() * layout.cols;
    for (int col = 0; col < layout.cols; ++col) {
      sums[col] += a[k] * FromBits(ToBits(words[col]) << shift & mask) * scales[col];
    }
  }
}

}  // namespace

void MultiplyInFloat64(const Kernels& kernels, ThreadPool& pool, const PackedWeights& weights,
                       const GemmSegment& segment, int64_t row) {
  const std::vector<double> a = reference::OperandRow(segment.a, row);
  const ChunkLayout& layout = weights.layout();
  pool.ParallelFor(CeilDiv(weights.n(), layout.cols), [&](int64_t strip, int /*thread*/) {
    Sums sums = {};
    Panel panel;
    for (int64_t chunk = 0; chunk < weights.chunks(); ++chunk) {
      weights.kernels().decode(weights.chunk(strip, chunk), weights.depth(chunk), panel);
      AddChunk(&a[chunk * kChunk], std::min<int64_t>(kChunk, weights.k() - chunk * kChunk), panel,
               layout, kernels.gemm.operands_per_word, sums);
    }
    const int64_t first = strip * layout.cols;
    for (int col = 0; col < std::min<int64_t>(layout.cols, weights.n() - first); ++col) {
      const float bias = segment.bias ? reference::GetElement(*segment.bias, 0, first + col)
                                      : weights.bias(strip)[col];
      const double product = sums[col] * weights.kernels().gain * weights.scales(strip)[col];
      reference::SetElement(segment.output, row, first + col, static_cast<float>(product + bias));
    }
  });
}

}  // namespace qmm::cpu
