// What one launch of the GEMM kernel is given, and which part of it each block computes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/sm80/layout.h"
#include "kernels/cuda/sm80/tiles.h"
#include "kernels/gpu/gemm.h"

namespace qmm::cuda::sm80 {

// A dense product or a grouped one. Members are those of GemmCall and GroupedGemmCall.
struct GemmParams {
  int m = 0;
  int n = 0;
  WeightsLayout layout;
  int splits = 1;
  int split_steps = 0;  // of each split; the last ones may have fewer, or none
  int row_tiles = 0;    // for a grouped product, a bound
  int col_tiles = 0;    // of one matrix

  gpu::Activations a;
  void* output = nullptr;
  DType output_dtype = DType::kBF16;

  // For a dense product.
  gpu::PackedWeights weights;
  const gpu::RowOutput* row_outputs = nullptr;

  // For a grouped product, which is one with `tiles`.
  const gpu::RowTile* tiles = nullptr;
  const int32_t* tile_count = nullptr;
  const int32_t* source_rows = nullptr;
  const gpu::PackedWeights* experts = nullptr;
  int matrices = 1;

  constexpr uint32_t blocks() const {
    return static_cast<uint32_t>(row_tiles) * col_tiles * matrices;
  }
};

constexpr GemmParams ParamsOf(const gpu::GemmShape& shape, const Tile& tile, int splits) {
  const WeightsLayout layout(shape.pair.weights, shape.n, shape.k);
  return {.m = static_cast<int>(shape.m),
          .n = static_cast<int>(shape.n),
          .layout = layout,
          .splits = splits,
          .split_steps = static_cast<int>(CeilDiv(layout.steps, splits)),
          .row_tiles = static_cast<int>(CeilDiv(shape.m, tile.rows)),
          .col_tiles = static_cast<int>(CeilDiv(layout.panels, tile.warps))};
}

// One block's share of the output.
struct Work {
  int first_row = 0;
  int rows = 0;  // zero if the block has nothing to do
  int col_tile = 0;
  int matrix = 0;
  gpu::PackedWeights weights;
};

// Dense blocks go down a band of this many rows before they move across, so that the blocks that
// run together share both operands in L2.
inline constexpr int kBandRows = 1024;

constexpr Work WorkOf(const GemmParams& params, int tile_rows, uint32_t block) {
  if (params.tiles != nullptr) {
    const int index = static_cast<int>(block / params.col_tiles / params.matrices);
    if (index >= *params.tile_count) return {};
    const gpu::RowTile tile = params.tiles[index];
    const int matrix = static_cast<int>(block / params.col_tiles % params.matrices);
    return {tile.first_row, tile.rows, static_cast<int>(block % params.col_tiles), matrix,
            params.experts[tile.expert * params.matrices + matrix]};
  }
  // The shortest products are spared the divisions.
  if (params.row_tiles == 1) return {0, params.m, static_cast<int>(block), 0, params.weights};
  const uint32_t band_tiles = kBandRows / tile_rows;
  const uint32_t top = block / (band_tiles * params.col_tiles) * band_tiles;
  const uint32_t height = std::min(band_tiles, params.row_tiles - top);
  const uint32_t within = block - top * params.col_tiles;
  const int first_row = static_cast<int>(top + within % height) * tile_rows;
  return {first_row, std::min(tile_rows, params.m - first_row), static_cast<int>(within / height),
          0, params.weights};
}

}  // namespace qmm::cuda::sm80
