// Weights in the layout of layout.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <vector>

#include "kernels/cpu/aligned_buffer.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/layout.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/plugin/backend.h"

namespace qmm::cpu {

// Keeps the memory of a few transient weights for the next ones. Thread-safe.
class SpareBuffers {
 public:
  SpareBuffers() { spares_.reserve(kMostSpares); }

  AlignedBuffer Take();  // may be empty
  void Return(AlignedBuffer buffer);

 private:
  static constexpr size_t kMostSpares = 4;
  static constexpr int64_t kLargestSpare = 64 << 20;

  std::mutex mutex_;
  std::vector<AlignedBuffer> spares_;
};

class PackedWeights final : public Weights {
 public:
  // `spares` outlives these weights. Throws std::bad_alloc.
  PackedWeights(const Kernels& kernels, ThreadPool& pool, const WeightsSource& source,
                SpareBuffers& spares);
  ~PackedWeights() override;

  int64_t device_bytes() const override { return strips_ * strip_bytes_; }

  int64_t n() const { return n_; }
  int64_t k() const { return k_; }
  const ChunkLayout& layout() const { return layout_; }
  const EncodingKernels& kernels() const { return kernels_; }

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
    return memory_.as<uint8_t>() + strip * strip_bytes_ + chunk * chunk_bytes_;
  }
  // They end the strip, where they are needed.
  float* ScalesAt(int64_t strip) const {
    return reinterpret_cast<float*>(ChunkAt(strip + 1, 0)) - 2 * layout_.cols;
  }

  void PackCodes(const Matrix& matrix, int64_t strip, int64_t chunk);
  void PackBlockScales(const Matrix& matrix, int64_t strip, int64_t chunk);
  void PackColumns(const ConvertKernels& convert, const WeightsSource& source, int64_t strip);
  int ColumnsIn(int64_t strip) const;

  const int64_t n_;
  const int64_t k_;
  const ChunkLayout layout_;
  const EncodingKernels& kernels_;
  const int64_t strips_;
  const int64_t chunk_bytes_;
  const int64_t strip_bytes_;
  SpareBuffers* const spares_;  // null unless transient
  AlignedBuffer memory_;
};

}  // namespace qmm::cpu
