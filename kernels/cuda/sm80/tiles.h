// The tiles of the GEMM kernel, and the choice among them. No choice here changes a result, except
// that of DecodeSplits.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/gpu/gemm.h"

namespace qmm::cuda::sm80 {

// The most that every GPU of compute capability 8.0 or later grants a block.
inline constexpr int kSharedBytes = 99 << 10;

// Requests of at most this many rows split K.
inline constexpr int kDecodeRows = 64;

// A team of warps multiplies `rows` rows of activations by a panel of weights for each warp. Where
// K is split, a block either has a team for each split, or one team that takes the splits in turn.
struct Tile {
  int rows;
  int warps;  // in a team
  int teams;  // when K is split among teams; the other launches have one
  bool splits_in_turn;
  int most_stages;
  int blocks_per_multiprocessor;  // bounds the registers
  // Roughly the cycles that a block takes of one of an H100's multiprocessors for each step of K,
  // worked out from its instructions and its loads.
  int step_cost;
};

inline constexpr std::array<Tile, 4> kTiles = {{
    {16, 1, 8, false, 3, 2, 90},
    {16, 4, 2, false, 6, 2, 260},
    {64, 4, 1, true, 4, 2, 560},
    {128, 4, 1, false, 4, 2, 960},
}};

// How many ranges of K a decode request sums apart. This follows from the weights' shape alone.
int DecodeSplits(int64_t n);

// An index of kTiles. `splits` is 1, or from DecodeSplits.
int ChooseTile(const gpu::GemmShape& shape, int splits, int multiprocessors);

// Grouped products never split K.
int ChooseGroupTileRows(int64_t rows, int experts);
int GroupedTileFor(int tile_rows);

}  // namespace qmm::cuda::sm80
