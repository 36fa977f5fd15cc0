#include "kernels/cpu/multiplier.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "kernels/cpu/pieces.h"

namespace qmm::cpu {

// Products add into a block's sum, blocks into a span's `sums`, and spans into `totals`. Up to
// K = 65536 a product passes through at most 128 + 8 + 64 additions, which keeps to 2^-16.
struct Multiplier::Workspace {
  union {
    Panel panel;
    AmxPanel amx_panel;
  };
  float sums[kMaxTaskRows * kMaxStripCols];
  float totals[kAmxShape.bundle_strips * kMaxTaskRows * kMaxStripCols];  // by strip, then by row

  // The AmxRow for the span that starts at `chunk`. A row's spans take the slots in turn.
  AmxRow& RowOf(const Bundle& bundle, int64_t chunk) {
    auto& [key, row] = slots[chunk / kSpanChunks % slots.size()];
    const Key wanted = {bundle.operands.generation(),
                        bundle.operands.words(chunk, bundle.first_row)};
    if (std::exchange(key, wanted) != wanted) row.prepared = false;
    return row;
  }

  using Key = std::pair<uint64_t, const float*>;
  struct Slot {
    Key key;
    AmxRow row;
  };
  std::array<Slot, 32> slots;
};

void Multiplier::Reserve() {
  if (workspaces_.as<Workspace>() != nullptr) return;
  workspaces_.Reserve(threads_ * sizeof(Workspace));
  std::uninitialized_default_construct_n(workspaces_.as<Workspace>(), threads_);
}

void Multiplier::RunTask(const Operands& operands, const Task& task,
                         std::span<const OutputRow> outputs, int thread) const {
  Workspace& workspace = workspaces_.as<Workspace>()[thread];
  for (int64_t strip = task.first_strip; strip < task.end_strip; strip += task.bundle_strips) {
    const int strips = std::min<int64_t>(task.bundle_strips, task.end_strip - strip);
    const Bundle bundle = {operands, *task.group.weights, task.first_row, task.rows, strip, strips};
    Sum(bundle, workspace);
    Write(bundle, workspace, outputs, task.group.first_output_col);
  }
}

// All the strips use one span of the operands while it is in the second-level cache.
void Multiplier::Sum(const Bundle& bundle, Workspace& workspace) const {
  const PackedWeights& weights = bundle.weights;
  const int count = bundle.rows * weights.layout().cols;
  for (int64_t first = 0; first < weights.chunks(); first += kSpanChunks) {
    const int64_t end = std::min(first + kSpanChunks, weights.chunks());
    for (int s = 0; s < bundle.strips; ++s) {
      const int64_t strip = bundle.first_strip + s;
      float* totals = workspace.totals + s * count;
      float* sums = first == 0 ? totals : workspace.sums;
      if (weights.uses_amx()) {
        const bool next_span = s + 1 == bundle.strips && end < weights.chunks();
        weights.kernels().multiply_amx(
            {.chunks = weights.chunk(strip, first),
             .end = weights.chunk(strip, end - 1) + weights.layout().bytes(weights.depth(end - 1)),
             .upcoming = next_span ? weights.chunk(bundle.first_strip, end)
                                   : weights.chunk(strip + 1, s + 1 < bundle.strips ? first : 0),
             .depth = static_cast<int>(end - 1 - first) * kChunk + weights.depth(end - 1),
             .chunk_scales = weights.format() == Format::kFp8_128x128,
             .scale_exponents = weights.scale_exponents(),
             .words = bundle.operands.words(first, bundle.first_row),
             .a_scales = bundle.operands.block_scales(first, bundle.first_row),
             .chunk_stride = bundle.operands.rows(),
             .rows = bundle.rows,
             .sums = sums,
             .row = workspace.RowOf(bundle, first)},
            workspace.amx_panel);
      } else {
        std::fill_n(sums, count, 0.0f);
        for (int64_t chunk = first; chunk < end; ++chunk) {
          SumChunk(bundle, strip, chunk, workspace.panel, sums);
        }
      }
      if (first > 0) kernels_.gemm.carry(sums, count, totals);
    }
  }
}

void Multiplier::SumChunk(const Bundle& bundle, int64_t strip, int64_t chunk, Panel& panel,
                          float* sums) const {
  const KernelShape& shape = kernels_.gemm.shape;
  const EncodingKernels& kernels = bundle.weights.kernels();
  const uint8_t* packed = bundle.weights.chunk(strip, chunk);
  const int depth = bundle.weights.depth(chunk);
  const bool use_panel = !MultipliesPacked(bundle.rows, shape);
  if (use_panel) kernels.decode(packed, depth, panel);

  // Tiles are of nearly equal height, since a very short tile stalls on its own sums.
  const int tiles = CeilDiv(bundle.rows, use_panel ? shape.tile_rows : shape.packed_rows);
  const int short_rows = bundle.rows / tiles;
  const int tall_tiles = bundle.rows % tiles;
  const uint8_t* upcoming = bundle.weights.chunk(strip, chunk + 1);
  const int lines = use_panel ? CeilDiv(upcoming - packed, kCacheLine * tiles) : 0;
  for (int index = 0, row = 0; index < tiles; ++index) {
    const int rows = short_rows + (index < tall_tiles);
    const Tile tile = {.words = bundle.operands.words(chunk, bundle.first_row + row),
                       .a_scales = bundle.operands.block_scales(chunk, bundle.first_row + row),
                       .depth = depth,
                       .sums = sums + row * shape.strip_cols};
    row += rows;
    if (!use_panel) {
      kernels.multiply_packed[rows - 1](packed, tile);
      continue;
    }
    // Each tile prefetches its share of the next chunk, so that loading overlaps multiplying.
    for (int line = 0; line < lines; ++line, upcoming += kCacheLine) {
      __builtin_prefetch(upcoming, 0, 2);
    }
    kernels.multiply_panel[rows - 1](panel, tile);
  }
}

void Multiplier::Write(const Bundle& bundle, Workspace& workspace,
                       std::span<const OutputRow> outputs, int64_t first_output_col) const {
  const PackedWeights& weights = bundle.weights;
  const int strip_cols = weights.layout().cols;
  const int64_t col = bundle.first_strip * strip_cols;
  const int cols = std::min<int64_t>(bundle.strips * strip_cols, weights.n() - col);
  static_assert(kAmxShape.bundle_strips * kMaxStripCols <= kPiece);
  Piece<float> products;
  Piece<float> bias;
  const Matrix* widened_bias = nullptr;
  for (int r = 0; r < bundle.rows; ++r) {
    const OutputRow& output = outputs[bundle.first_row + r];
    if (output.bias != nullptr && output.bias != widened_bias) {
      kernels_.convert.widen(output.bias->dtype, ValueAddress(*output.bias, 0, col), cols, bias);
      widened_bias = output.bias;
    }
    for (int s = 0; s < bundle.strips; ++s) {
      const int64_t strip = bundle.first_strip + s;
      kernels_.gemm.scale(workspace.totals + (s * bundle.rows + r) * strip_cols,
                          bundle.operands.scale(bundle.first_row + r), weights.scales(strip),
                          output.bias ? &bias[s * strip_cols] : weights.bias(strip),
                          &products[s * strip_cols]);
    }
    kernels_.convert.narrow(products.data(), cols, output.dtype, /*saturate=*/false,
                            output.values + (first_output_col + col) * SizeOf(output.dtype));
  }
}

}  // namespace qmm::cpu
