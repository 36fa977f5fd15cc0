// The GEMM kernels' tile shapes, and the pure functions that choose among them.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

// For FP8 by FP8. Every tile sums in the same order.
struct Fp8Tile {
  int m;  // 16 to 64 on one warpgroup; 128 or 256 on two
  int n;
  int stages;
  int steps_per_stage;  // narrow tiles multiply several K steps between waits
  int cluster_m = 1;    // blocks that share their weights by multicast
  int cluster_n = 1;    // blocks that share their activations
};

inline constexpr std::array kFp8Tiles = {
#include "kernels/cuda/fp8_tiles.inc"
};

// For BF16 by anything. Every tile sums in the same order, given the number of splits.
struct MixedTile {
  int m;
  int n;  // 128 or 256
  int stages;
  int blocks_per_multiprocessor;
};

inline constexpr std::array kMixedTiles = {
#include "kernels/cuda/mixed_tiles.inc"
};

// Requests of up to this many rows split K in the mixed kernel.
inline constexpr int kDecodeRows = 64;
inline constexpr int kMostSplits = 8;  // the largest portable cluster

// Indices into the tables.
int ChooseFp8Tile(const gpu::GemmShape& shape, int multiprocessors);
int ChooseMixedTile(const gpu::GemmShape& shape, bool decode, int multiprocessors);

// How many blocks share K for a decode request. It fixes the order of sums, so it takes neither M
// nor the device.
int DecodeSplits(int64_t n, int64_t k);

}  // namespace qmm::cuda
