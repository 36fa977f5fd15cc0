// A quantize tile's input in registers, and its largest magnitudes.
//
// Every thread of a block must call these, also one whose runs lie outside the matrix: it holds
// zeros, and takes part in each shuffle and barrier.
#pragma once

#include <cstdint>

#include "kernels/gpu/row_kernels.h"
#include "kernels/gpu/run.cuh"

namespace qmm::gpu {

inline constexpr int kRunsPerThread = 1 << (kLogQuantizeRuns - kLogTileThreads);

QMM_DEVICE uint32_t MaxBits(uint32_t a, uint32_t b) { return a < b ? b : a; }

// The thread's `turn`th run within the tile.
QMM_DEVICE int RunIndex(int turn) { return turn * kTileThreads + device::ThreadIndex(); }

// kBits is the width of an input element.
template <int kBits>
struct TileInput {
  using Run = Words<RunSpan<kBits>::kWords>;

  QMM_DEVICE TileInput(const QuantizeJob& job, const Tile& tile) {
    QMM_UNROLL
    for (int turn = 0; turn < kRunsPerThread; ++turn) {
      const Position at = tile.PositionOf(RunIndex(turn));
      runs[turn] =
          at.row < job.tiling.rows ? LoadRun<kBits>(job.input, at, job.tiling.cols) : Run{};
    }
  }

  Run runs[kRunsPerThread];
};

// The float32 bits of the largest magnitude, counting infinity and NaN as the largest.
QMM_DEVICE uint32_t PeakBits(const Words<16>& run, bool /*is_f16*/) {
  uint32_t peak = 0;
  QMM_UNROLL
  for (const uint32_t word : run.word) peak = MaxBits(peak, word & 0x7FFFFFFF);
  return peak;
}

QMM_DEVICE uint32_t PeakBits(const Words<8>& run, bool is_f16) {
  uint32_t peaks = 0;
  QMM_UNROLL
  for (const uint32_t word : run.word) peaks = device::MaxHalves(peaks, word & 0x7FFF7FFF);
  const uint32_t peak = MaxBits(peaks >> 16, peaks & 0xFFFF);
  return is_f16 ? MagnitudeBits(device::UnpackF16(peak)) : peak << 16;
}

struct RunAmax {
  uint32_t bits;  // of the largest finite magnitude
  int non_finite_count;
};

template <int kWords>
QMM_DEVICE RunAmax FindAmax(const Words<kWords>& run, bool is_f16) {
  const uint32_t peak = PeakBits(run, is_f16);
  if (peak < kF32InfinityBits) [[likely]] {
    return {peak, 0};
  }
  RunAmax amax = {0, 0};
  const RunValues x = Unpack(run, is_f16);
  QMM_UNROLL
  for (const float value : x.value) {
    amax.bits = MaxBits(amax.bits, IsFinite(value) ? MagnitudeBits(value) : 0);
    amax.non_finite_count += !IsFinite(value);
  }
  return amax;
}

// Over each aligned group of `lanes` lanes, a power of two; at most over the wave.
QMM_DEVICE uint32_t MaxOverLanes(uint32_t bits, int lanes) {
  QMM_UNROLL
  for (int distance = 1; distance < device::kWaveSize; distance *= 2) {
    if (distance < lanes) bits = MaxBits(bits, device::ShuffleXor(bits, distance));
  }
  return bits;
}

// Raises *amax_bits, in device memory, to the block's maximum. Once per kernel.
QMM_DEVICE void RaiseToBlockMax(uint32_t* amax_bits, uint32_t bits) {
  constexpr int kWaves = kTileThreads / device::kWaveSize;
  QMM_SHARED uint32_t wave_max[kWaves];
  const int thread = device::ThreadIndex();
  bits = MaxOverLanes(bits, device::kWaveSize);
  if (thread % device::kWaveSize == 0) wave_max[thread / device::kWaveSize] = bits;
  device::BlockBarrier();
  if (thread != 0) return;
  QMM_UNROLL
  for (const uint32_t other : wave_max) bits = MaxBits(bits, other);
  device::AtomicMax(amax_bits, bits);
}

}  // namespace qmm::gpu
