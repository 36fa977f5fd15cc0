// The scheduler and the epilogue that make a kernel multiply all of a layer's experts in one
// launch.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/epilogue.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/gpu/activation.cuh"

namespace qmm::cuda {

// The columns of the output: with a fused activation, those of the padded hidden rows.
constexpr int64_t HiddenCols(const gpu::GroupedGemmCall& call) {
  return PacksGate(call.activation->gate_packing) ? call.shape.n / 2 : call.shape.n;
}
constexpr int64_t OutputCols(const gpu::GroupedGemmCall& call) {
  return call.activation ? RoundUp(HiddenCols(call), kStepK) : call.shape.n;
}

// Takes row tiles from the routing kernel's list, and goes across each before the next. A tile's
// weights are two slices. With a fused activation they hold the gate's and the up rows of the same
// hidden columns, so that the tile makes kSliceRows of those.
template <typename C>
class GroupedScheduler : public Operands {
 public:
  static constexpr int kSlices = 2;
  static constexpr int kLoaderThreads = C::kBlocks == 2 ? 32 : 64;
  static_assert(C::kN == 2 * kSliceRows && C::kMulticast == 1 && !C::kMaySplit);

  explicit GroupedScheduler(const gpu::GroupedGemmCall& call)
      : Operands(call.shape, call.a),
        source_rows_(call.source_rows),
        weights_(call.weights),
        tiles_(call.tiles),
        tile_count_(call.tile_count),
        max_tiles_(call.max_tiles),
        matrices_(call.matrices),
        tile_cols_(call.activation ? kSliceRows : C::kN),
        across_(CeilDiv(OutputCols(call), tile_cols_)),
        real_cols_(call.activation ? HiddenCols(call) : call.shape.n) {
    if (!call.activation || call.activation->gate_packing == GatePacking::kInterleaved) return;
    first_slice_step_ = kSliceRows;
    second_slice_offset_ = call.matrices == 2 ? 0 : real_cols_;
  }

  constexpr int splits() const { return 1; }
  constexpr int cluster() const { return 1; }
  uint32_t max_blocks() const { return max_tiles_ * across_.value(); }

  QMM_DEVICE uint32_t first() const { return blockIdx.x; }
  QMM_DEVICE uint32_t stride() const { return gridDim.x; }
  QMM_DEVICE uint32_t count() const { return *tile_count_ * across_.value(); }

  QMM_DEVICE Tile<2> operator[](uint32_t index) const {
    const gpu::RowTile rows = tiles_[index / across_];
    const int column = index % across_;
    const gpu::PackedWeights* matrices = weights_ + rows.expert * matrices_;
    const int first_slice = column * first_slice_step_;
    return {.row = rows.first_row,
            .rows = rows.rows,
            .col = column * tile_cols_,
            .first_step = 0,
            // A tile that is all padding stores zeros, whatever its sums.
            .end_step = column * tile_cols_ < real_cols_ ? layout.steps : 1,
            .slices = {{matrices, first_slice},
                       {matrices + matrices_ - 1, first_slice + second_slice_offset_}}};
  }

  // The row of `a` that a tile's row multiplies. Rows that do not exist get the last one.
  QMM_DEVICE int SourceRow(const Tile<2>& tile, int row) const {
    const int sorted = tile.row + min(row, tile.rows - 1);
    return source_rows_ != nullptr ? source_rows_[sorted] : sorted;
  }

  // Gathers one tile's activations by cp.async, as TMA cannot. Eight threads share a row. Rows that
  // do not exist are left stale, and their sums are never stored.
  class Loader {
   public:
    QMM_DEVICE Loader(const GroupedScheduler& scheduler, const Tile<2>& tile, int thread)
        : values_(static_cast<const char*>(scheduler.a.values) + thread % 8 * 16),
          thread_(thread),
          rows_left_(tile.rows - thread / 8) {
      asm volatile("" : "+r"(thread));  // or the rows' numbers would be kept from tile to tile
      const uint32_t row_bytes = scheduler.layout.steps * C::kBoxesPerStep * kBoxBytes;
      QMM_UNROLL
      for (int i = 0; i < kTurns; ++i) {
        offsets_[i] = scheduler.SourceRow(tile, thread / 8 + i * kRowsPerTurn) * row_bytes;
      }
    }

    // Arrives at `full` once, when this thread's copies have landed.
    template <typename Boxes>
    QMM_DEVICE void Load(Boxes& to, int first_box, int boxes, Mbarrier& full) const {
      // The empty assembly keeps the compiler from recomputing these two for every row.
      const char* from = values_ + int64_t{first_box} * kBoxBytes;
      uint32_t first_row = SharedAddress(&to[0][thread_ / 8][(thread_ ^ thread_ / 8) % 8 * 16]);
      asm("" : "+l"(from), "+r"(first_row));
      QMM_UNROLL
      for (int i = 0; i < kTurns; ++i) {
        const int down = i * kRowsPerTurn;
        const char* row = from + offsets_[i];
        asm("" : "+l"(row));  // or it would keep an offset for every box of every row
        QMM_UNROLL
        for (int box = 0; box < C::kSteps * C::kBoxesPerStep; ++box) {
          if (down >= rows_left_ || (box >= C::kBoxesPerStep && box >= boxes)) continue;
          CpAsync16((first_row ^ down % 8 * 16) + (box * C::kM + down) * kBoxBytes,
                    row + box * kBoxBytes);
        }
      }
      full.ArriveAfterCpAsync();
    }

    // Where the float32 block scales of the tile's row `first + down` start, in bytes. This thread
    // must gather that row, `first` be below 16, and `down` be a constant.
    QMM_DEVICE uint64_t ScalesOffset(int first, int down) const {
      const uint32_t values =
          first < 8 ? offsets_[down / kRowsPerTurn] : offsets_[(down + 8) / kRowsPerTurn];
      return values / (kStepK / sizeof(float));
    }

   private:
    static constexpr int kRowsPerTurn = kLoaderThreads / 8;
    static constexpr int kTurns = C::kM / kRowsPerTurn;

    const char* values_;
    uint32_t thread_;
    int rows_left_;             // from this thread's first row on
    uint32_t offsets_[kTurns];  // where each of its rows starts in `a`
  };

 private:
  const int32_t* source_rows_;
  const gpu::PackedWeights* weights_;
  const gpu::RowTile* tiles_;
  const int32_t* tile_count_;
  uint32_t max_tiles_;
  int matrices_;
  int tile_cols_;  // of the output
  Divisor across_;
  int real_cols_;  // of the output, without its padding
  int first_slice_step_ = C::kN;
  int second_slice_offset_ = kSliceRows;
};

// Applies the layer's activation, if the call has one, and then stores.
class LayerEpilogue {
 public:
  static absl::StatusOr<LayerEpilogue> Create(const gpu::GroupedGemmCall& call, bool fragments) {
    LayerEpilogue epilogue;
    QMM_ASSIGN_OR_RETURN(
        epilogue.store_,
        StoreEpilogue::Create(call.output, call.output_dtype, {call.shape.m, OutputCols(call)},
                              nullptr, fragments ? kSliceRows : 0));
    if (call.activation) {
      epilogue.formula_ = *call.activation;
      epilogue.hidden_ = static_cast<uint32_t*>(call.output);
      epilogue.hidden_cols_ = static_cast<int>(HiddenCols(call));
    }
    return epilogue;
  }

  // With an activation, a quad holds the gate and up products of two hidden columns.
  QMM_DEVICE int2 QuadColumns(int quad) const {
    if (hidden_ == nullptr || interleaved()) return store_.QuadColumns(quad);
    return {2 * quad, kSliceRows + 2 * quad};
  }

  template <int kRows>
  QMM_DEVICE void StoreQuads(int row, int step, int rows, int col, int quad,
                             const float4 (&y)[kRows]) const {
    if (hidden_ == nullptr) return store_.StoreQuads(row, step, rows, col, quad, y);
    float hidden[2 * kRows];
    float up[2 * kRows];
    QMM_UNROLL
    for (int i = 0; i < kRows; ++i) {
      hidden[2 * i] = y[i].x;
      hidden[2 * i + 1] = interleaved() ? y[i].z : y[i].y;
      up[2 * i] = interleaved() ? y[i].y : y[i].z;
      up[2 * i + 1] = y[i].w;
    }
    gpu::GateAll(formula_, hidden, up);
    col += 2 * quad;
    const uint32_t real = col + 1 < hidden_cols_ ? ~0u : col < hidden_cols_ ? 0xFFFF : 0;
    const int64_t pairs_per_row = (hidden_cols_ + kStepK - 1) / kStepK * (kStepK / 2);
    uint32_t* to = hidden_ + row * pairs_per_row + col / 2;
    QMM_UNROLL
    for (int i = 0; i < kRows; ++i, to += step * pairs_per_row) {
      const uint32_t pair = gpu::device::PackBF16(hidden[2 * i], hidden[2 * i + 1]) & real;
      if (i < rows) *to = pair;
    }
  }

  QMM_DEVICE void StoreFragment(int row, int rows, int col, const float (&y)[kSliceRows],
                                uint16_t* buffer) const {
    if (hidden_ == nullptr) return store_.StoreFragment(row, rows, col, y, buffer);
    constexpr int kCount = kSliceRows / 2;
    const int quad_lane = LaneIndex() % 4;
    float hidden[kCount];
    float up[kCount];
    if (interleaved()) {
      // Each lane has the gate and up of one hidden column in every 8 columns of `y`. A fragment
      // wants two neighbouring hidden columns in a lane, so the four lanes of a row trade them.
      QMM_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        const int from = i / 8 * 8 + i / 4 % 2 * 2 + i % 2;
        const int source_lane = quad_lane % 2 * 2 + i / 2 % 2;
        const float low = __shfl_sync(~0u, y[from], source_lane, 4);
        const float high = __shfl_sync(~0u, y[from + 4], source_lane, 4);
        (i % 2 ? up : hidden)[i / 2] = quad_lane < 2 ? low : high;
      }
    } else {
      QMM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        hidden[i] = y[i];
        up[i] = y[kCount + i];
      }
    }
    gpu::GateAll(formula_, hidden, up);
    if (col + kSliceRows > hidden_cols_) {
      QMM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (col + i / 4 * 8 + 2 * quad_lane + i % 2 >= hidden_cols_) hidden[i] = 0.0f;
      }
    }
    store_.StoreFragment(row, rows, col, hidden, buffer);
  }

 private:
  QMM_DEVICE bool interleaved() const { return formula_.gate_packing == GatePacking::kInterleaved; }

  StoreEpilogue store_;
  FeedForwardFormula formula_;
  uint32_t* hidden_ = nullptr;  // pairs of BF16; null without an activation
  int hidden_cols_ = 0;
};

template <typename C>
absl::Status LaunchGrouped(gpu::NativeStream stream, const gpu::GroupedGemmCall& call) {
  if (call.shape.m * RoundUp(call.shape.k, kStepK) * C::kBoxesPerStep > UINT32_MAX) {
    return absl::ResourceExhaustedError("the rows of a layer's pass would take 4 GiB or more");
  }
  QMM_ASSIGN_OR_RETURN(const auto epilogue, LayerEpilogue::Create(call, C::kStoresFragments));
  return LaunchGemm<C>(stream, GroupedScheduler<C>(call), epilogue);
}

}  // namespace qmm::cuda
