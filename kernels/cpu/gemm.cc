#include "kernels/cpu/gemm.h"

#include <algorithm>

#include "kernels/cpu/pieces.h"
#include "kernels/cpu/tiling.h"
#include "kernels/cpu/wide_range.h"

namespace qmm::cpu {
namespace {

// Products add into a block's sum, blocks into `sums`, and every 1024 K those into `totals`. Up to
// K = 65536 a product passes through at most 128 + 8 + 64 additions, which keeps to 2^-16.
constexpr int kChunksPerCarry = 8;

}  // namespace

struct Multiplier::Workspace {
  Panel panel;
  float sums[kMaxTaskRows * kMaxStripCols];
  float totals[kMaxTaskRows * kMaxStripCols];
};

void Multiplier::Run(const PackedWeights& weights, std::span<const GemmSegment> segments) {
  workspaces_.Reserve(pool_.threads() * sizeof(Workspace));
  activations_.Start(segments);
  while (activations_.NextWave(weights.kernels().gain)) {
    MultiplyWave(weights);
    for (const Activations::Row& row : activations_.rows()) {
      if (!row.tame) MultiplyInFloat64(kernels_, pool_, weights, *row.segment, row.index);
    }
  }
}

void Multiplier::MultiplyWave(const PackedWeights& weights) {
  const KernelShape& shape = kernels_.gemm.shape;
  const int64_t m = activations_.rows().size();
  const int64_t strips = CeilDiv(weights.n(), shape.strip_cols);
  const Tiling tiling = ChooseTiling(m, weights.n(), weights.k(), shape, pool_.threads());
  // Threads go through the same rows together, which keeps those in the shared cache.
  pool_.ParallelFor(tiling.tasks(), [&](int64_t task, int thread) {
    Workspace& workspace = workspaces_.as<Workspace>()[thread];
    const int64_t first_row = task / tiling.strip_groups * tiling.rows;
    const int64_t first_strip = task % tiling.strip_groups * tiling.strips;
    const int rows = std::min<int64_t>(tiling.rows, m - first_row);
    for (int64_t strip = first_strip; strip < std::min(first_strip + tiling.strips, strips);
         ++strip) {
      const Part part = {weights, strip, first_row, rows};
      Sum(part, workspace);
      Write(part, workspace);
    }
  });
}

void Multiplier::Sum(const Part& part, Workspace& workspace) const {
  const int count = part.rows * kernels_.gemm.shape.strip_cols;
  std::fill_n(workspace.sums, count, 0.0f);
  std::fill_n(workspace.totals, count, 0.0f);
  const int64_t chunks = part.weights.chunks();
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    SumChunk(part, chunk, workspace);
    if ((chunk + 1) % kChunksPerCarry == 0 || chunk + 1 == chunks) {
      kernels_.gemm.carry(workspace.sums, count, workspace.totals);
    }
  }
}

void Multiplier::SumChunk(const Part& part, int64_t chunk, Workspace& workspace) const {
  const KernelShape& shape = kernels_.gemm.shape;
  const EncodingKernels& kernels = part.weights.kernels();
  const uint8_t* packed = part.weights.chunk(part.strip, chunk);
  const int depth = part.weights.depth(chunk);
  const bool use_panel = !MultipliesPacked(part.rows, shape);
  if (use_panel) kernels.decode(packed, depth, workspace.panel);

  // Tiles are of nearly equal height, since a very short one waits on its own sums.
  const int tiles = CeilDiv(part.rows, use_panel ? shape.tile_rows : shape.packed_rows);
  const int short_rows = part.rows / tiles;
  const int tall_tiles = part.rows % tiles;
  const uint8_t* upcoming = part.weights.chunk(part.strip, chunk + 1);
  const int lines = use_panel ? CeilDiv(upcoming - packed, kCacheLine * tiles) : 0;
  for (int index = 0, row = 0; index < tiles; ++index) {
    const int rows = short_rows + (index < tall_tiles);
    const Tile tile = {.words = activations_.words(chunk, part.first_row + row),
                       .a_scales = activations_.block_scales(chunk, part.first_row + row),
                       .depth = depth,
                       .sums = workspace.sums + row * shape.strip_cols};
    row += rows;
    if (!use_panel) {
      kernels.multiply_packed[rows - 1](packed, tile);
      continue;
    }
    // Each fetches its share of the next chunk, so that memory works while the multipliers do.
    for (int line = 0; line < lines; ++line, upcoming += kCacheLine) {
      __builtin_prefetch(upcoming, 0, 2);
    }
    kernels.multiply_panel[rows - 1](workspace.panel, tile);
  }
}

void Multiplier::Write(const Part& part, Workspace& workspace) const {
  const int strip_cols = kernels_.gemm.shape.strip_cols;
  const int64_t col = part.strip * strip_cols;
  const int cols = std::min<int64_t>(strip_cols, part.weights.n() - col);
  Piece<float> own_bias;
  for (int r = 0; r < part.rows; ++r) {
    const Activations::Row& row = activations_.rows()[part.first_row + r];
    const GemmSegment& segment = *row.segment;
    if (segment.bias && (r == 0 || row.index == 0)) {
      kernels_.convert.widen(segment.bias->dtype, ValueAddress(*segment.bias, 0, col), cols,
                             own_bias);
    }
    float* totals = workspace.totals + r * strip_cols;
    kernels_.gemm.scale(row.scale, part.weights.scales(part.strip),
                        segment.bias ? own_bias.data() : part.weights.bias(part.strip), totals);
    kernels_.convert.narrow(totals, cols, segment.output.dtype, /*saturate=*/false,
                            ValueAddress(segment.output, row.index, col));
  }
}

}  // namespace qmm::cpu
