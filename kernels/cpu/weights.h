// Weights in the layout of layout.h.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/layout.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/weight_memory.h"
#include "kernels/plugin/backend.h"

namespace qmm::cpu {

class PackedWeights final : public Weights {
 public:
  // `memory` outlives these weights. Throws std::bad_alloc.
  PackedWeights(const Kernels& kernels, ThreadPool& pool, const WeightsSource& source,
                WeightMemory& memory);

  int64_t device_bytes() const override { return strips_ * strip_bytes_; }

  Format format() const { return format_; }
  int64_t n() const { return n_; }
  int64_t k() const { return k_; }
  const ChunkLayout& layout() const { return layout_; }
  const EncodingKernels& kernels() const { return kernels_; }
  // The largest magnitude of an MX scale's exponent, or zero in the other formats.
  int scale_exponents() const { return scale_exponents_; }
  bool uses_amx() const {
    return kernels_.multiply_amx != nullptr && scale_exponents_ <= kAmxScaleExponents;
  }

  int64_t strips() const { return strips_; }
  int64_t chunks() const { return CeilDiv(k_, kChunk); }
  // The length of a chunk, padded.
  int depth(int64_t chunk) const {
    return std::min<int64_t>(kChunk, RoundUp(k_, kDepthStep) - chunk * kChunk);
  }
  const uint8_t* chunk(int64_t strip, int64_t chunk) const { return ChunkAt(strip, chunk); }

  // For each column of a strip: its row, tensor or global scale, and its bias or zero.
  const float* scales(int64_t strip) const { return ScalesAt(strip); }
  const float* bias(int64_t strip) const { return ScalesAt(strip) + layout_.cols; }

 private:
  uint8_t* ChunkAt(int64_t strip, int64_t chunk) const {
    return memory_.data() + strip * strip_bytes_ + chunk * chunk_bytes_;
  }
  // The scales and biases come last in a strip, since a kernel needs them last.
  float* ScalesAt(int64_t strip) const {
    return reinterpret_cast<float*>(ChunkAt(strip + 1, 0)) - 2 * layout_.cols;
  }

  void PackCodes(const Matrix& matrix, int64_t strip, int64_t chunk);
  void PackBlockScales(const Matrix& matrix, int64_t strip, int64_t chunk);
  void PackColumns(const ConvertKernels& convert, const WeightsSource& source, int64_t strip);
  int ColumnsIn(int64_t strip) const;

  const Format format_;
  const int64_t n_;
  const int64_t k_;
  const ChunkLayout layout_;
  const EncodingKernels& kernels_;
  const int64_t strips_;
  const int64_t chunk_bytes_;
  const int64_t strip_bytes_;
  const WeightMemory::Block memory_;
  std::atomic<int> scale_exponents_ = 0;
};

}  // namespace qmm::cpu
