// The end of a tile in the kernels that compute the transposed product (mixed_gemm.cuh and
// folded_gemm.cuh). Their sums go through shared memory to come out in rows. Where the blocks of a
// cluster split K, that is also where their sums are added, in rank order.
#pragma once

#include "kernels/cuda/sm90/epilogue.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"

namespace qmm::cuda {

QMM_DEVICE float4 LoadPairs(const float* row, int2 cols) {
  const float2 low = *reinterpret_cast<const float2*>(row + cols.x);
  const float2 high = *reinterpret_cast<const float2*>(row + cols.y);
  return {low.x, low.y, high.x, high.y};
}

// Four sums, added over the cluster's blocks in rank order.
QMM_DEVICE float4 AddSplits(const float* local, int splits) {
  float4 parts[kMostSplits];
  QMM_UNROLL
  for (int rank = 0; rank < kMostSplits; ++rank) {
    parts[rank] = rank < splits ? LoadSharedCluster(local, rank) : float4{};
  }
  float4 sum = {};
  QMM_UNROLL
  for (const float4& part : parts) {
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  return sum;
}

// The fewest equal chunks in which `rows` rows pass through room for `room` of them.
constexpr int ChunksFor(int rows, int room) {
  int chunks = 1;
  while (rows % (8 * chunks) != 0 || rows / chunks > room) ++chunks;
  return chunks;
}

// The slice of a tile's weights that a consumer warp multiplies.
template <int kSlices>
QMM_DEVICE WeightsSlice SliceOf(const Tile<kSlices>& tile, int warp) {
  return warp < 4 ? tile.slices[0] : tile.slices[kSlices - 1];
}

// One thread's part in finishing one tile: four columns of every eighth row. `C` is the kernel's
// Config.
template <typename C, typename Scheduler, typename Epilogue>
class TransposedFinish {
  static constexpr int kM = C::kM;
  static constexpr int kN = C::kN;
  static constexpr int kConsumers = 32 * C::kWarps;
  static constexpr int kScalesPerThread = CeilDiv(kM, kConsumers);

  // Rows of sums are padded against bank conflicts. A block that may split K has one tile, and uses
  // the whole ring for them. Any other block holds on to its last stage, and passes the sums
  // through it in chunks while the next tile is being loaded.
  using SumsRow = float[kN + 4];
  static constexpr int kRoom = sizeof(typename C::Stage) * (C::kMaySplit ? C::kStages : 1);
  static constexpr int kChunks = ChunksFor(kM, kRoom / sizeof(SumsRow));
  static constexpr int kChunkRows = kM / kChunks;
  static_assert(!C::kMaySplit || kChunks == 1);
  // How many rows a thread finishes at once, so that their latencies overlap.
  static constexpr int kBatch = C::kMaySplit           ? 1
                                : kChunkRows % 32 == 0 ? 4
                                : kChunkRows % 24 == 0 ? 3
                                : kChunkRows % 16 == 0 ? 2
                                                       : 1;

 public:
  // Fetches the scales and bias, so it pays to call this before the main loop.
  QMM_DEVICE TransposedFinish(const Scheduler& scheduler, const Epilogue& epilogue,
                              const Tile<Scheduler::kSlices>& tile)
      : scheduler_(scheduler), epilogue_(epilogue), tile_(tile) {
    QMM_UNROLL
    for (int i = 0; i < kScalesPerThread; ++i) {
      row_scales_[i] = RowScale(scheduler.a, scheduler.SourceRow(tile, ScaleRow(i) % kM));
    }
    constexpr int kWidth = kN / Scheduler::kSlices;
    const int2 pairs = epilogue.QuadColumns(Quad());
    QMM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int pair = i < 2 ? pairs.x : pairs.y;
      const WeightsSlice slice = SliceOf(tile, pair / 16);
      const gpu::PackedWeights& matrix = *slice.matrix;
      const int col = min(slice.row + pair % kWidth + i % 2, scheduler.n - 1);
      scales_[i] = C::ColumnScale(matrix, col);
      bias_[i] = matrix.bias != nullptr ? matrix.bias[col] : kNoBias;
    }
  }

  // All consumers call this. It releases `last_stage`, if there may be another tile.
  QMM_DEVICE void Store(typename C::Shared& shared, int last_stage, int warp,
                        const float (&sums)[kM / 2]) const {
    const int lane = LaneIndex();
    const int2 pairs = epilogue_.QuadColumns(Quad());
    const int splits = scheduler_.splits();
    const int first_row = blockIdx.x % splits * 8 + threadIdx.x / (kN / 4);
    auto* transposed = reinterpret_cast<SumsRow*>(&shared.stages[C::kMaySplit ? 0 : last_stage]);
    QMM_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      NamedBarrierSync(1, kConsumers);  // the stage, or the previous chunk, has been read
      QMM_UNROLL
      for (int i = 0; i < kScalesPerThread && chunk == 0; ++i) {
        if (ScaleRow(i) < kM) shared.row_scales[ScaleRow(i)] = row_scales_[i];
      }
      QMM_UNROLL
      for (int i = 0; i < kChunkRows / 2; ++i) {
        transposed[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + i / 2 % 2 * 8 + lane / 4] =
            sums[chunk * kChunkRows / 2 + i];
      }
      splits > 1 ? ClusterSync() : NamedBarrierSync(1, kConsumers);

      const int top = chunk * kChunkRows;
      const int rows = min(kChunkRows, tile_.rows - top);
      const int step = 8 * splits;
      QMM_NO_UNROLL
      for (int first = first_row; first < rows; first += kBatch * step) {
        float4 y[kBatch];
        QMM_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int row = first + i * step;
          const float4 sum = splits > 1 ? AddSplits(transposed[row] + pairs.x, splits)
                                        : LoadPairs(transposed[row], pairs);
          y[i] = Apply(sum, shared.row_scales[top + row]);
        }
        epilogue_.StoreQuads(tile_.row + top + first, step, (rows - first + 7) / 8, tile_.col,
                             Quad(), y);
      }
    }
    if (C::kMaySplit) return;
    FenceProxyAsync();
    __syncwarp();
    shared.ring.Release(last_stage);
  }

 private:
  static QMM_DEVICE int Quad() { return threadIdx.x % (kN / 4); }
  // The rows whose scales this thread fetches.
  static QMM_DEVICE uint32_t ScaleRow(int i) { return threadIdx.x + i * kConsumers; }

  QMM_DEVICE float4 Apply(float4 sums, float row_scale) const {
    const auto apply = [&](float sum, int i) {
      return C::Output(sum, row_scale, scales_[i], bias_[i]);
    };
    return {apply(sums.x, 0), apply(sums.y, 1), apply(sums.z, 2), apply(sums.w, 3)};
  }

  const Scheduler& scheduler_;
  const Epilogue& epilogue_;
  const Tile<Scheduler::kSlices>& tile_;
  float row_scales_[kScalesPerThread];
  float scales_[4];
  float bias_[4];
};

template <typename C>
absl::Status LaunchDenseTransposed(gpu::NativeStream stream, const gpu::GemmCall& call,
                                   int splits) {
  QMM_ASSIGN_OR_RETURN(const auto scheduler, DenseScheduler<C>::Create(call, splits));
  QMM_ASSIGN_OR_RETURN(
      const auto epilogue,
      StoreEpilogue::Create(call.output, call.output_dtype, {call.shape.m, call.shape.n},
                            call.row_outputs, C::kStoresFragments ? 16 : 0));
  return LaunchGemm<C>(stream, scheduler, epilogue);
}

}  // namespace qmm::cuda
