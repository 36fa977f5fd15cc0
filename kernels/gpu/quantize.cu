// The fused amax-and-quantize kernel, for every format. A block reads its tile once into registers,
// finds each scale block's amax there, and writes codes, or the values that they stand for.
#include "kernels/formats/scale.h"
#include "kernels/gpu/amax.cuh"
#include "kernels/gpu/block_scale.cuh"

namespace qmm::gpu {
namespace {

// Turns each run's own maximum into its scale block's.
template <Format kFormat>
QMM_DEVICE void ShareMaxima(const Tile& tile, uint32_t (&bits)[kRunsPerThread]) {
  const int lanes =
      kFormat == Format::kFp8Row ? 1 << tile.log_width() : BlockCols(kFormat) / kRunLength;
  QMM_UNROLL
  for (uint32_t& run_bits : bits) run_bits = MaxOverLanes(run_bits, lanes);
  if constexpr (kFormat == Format::kFp8Row || BlockRows(kFormat) > 1) {
    // These blocks span waves. A tile holds at most 128 of them.
    QMM_SHARED uint32_t block_max[128];
    const auto block_of = [&](int turn) {
      const int row = RunIndex(turn) >> tile.log_width();
      if (kFormat == Format::kFp8Row) return row;
      const int across = (1 << tile.log_width()) / lanes;
      return row / BlockRows(kFormat) * across + (RunIndex(turn) / lanes & (across - 1));
    };
    if (device::ThreadIndex() < 128) block_max[device::ThreadIndex()] = 0;
    device::BlockBarrier();
    if ((device::ThreadIndex() % device::kWaveSize & (lanes - 1)) == 0) {
      QMM_UNROLL
      for (int turn = 0; turn < kRunsPerThread; ++turn) {
        device::AtomicMax(&block_max[block_of(turn)], bits[turn]);
      }
    }
    device::BlockBarrier();
    QMM_UNROLL
    for (int turn = 0; turn < kRunsPerThread; ++turn) bits[turn] = block_max[block_of(turn)];
  }
}

// kBits is the width of an input element. Fake quantization and widening get kernels of their own,
// which keeps their registers out of the one that writes codes.
template <Format kFormat, int kBits, bool kWritesCodes>
QMM_KERNEL(kTileThreads, kBits == 16 && kWritesCodes ? 4 : 2)
void QuantizeKernel(QMM_PARAMS(QuantizeParams) params) {
  const uint32_t block = device::BlockIndex();
  const TileSource source = FindTile(params, block);
  const QuantizeJob& job = params.table.segments[source.segment];
  Tally* tally = params.tallies + source.segment;
  const int cols = source.output_cols;
  const Tile& tile = source.tile;
  device::GridDependencyWait();

  const TileInput<kBits> input(source);
  float tensor_scale = 1.0f;
  if (HasTensorScale(kFormat)) {
    tensor_scale =
        job.has_static_scale
            ? job.scale_option
            : TensorScale(kFormat, FromBits(device::Load(&tally->amax_bits)), job.scale_option);
  }

  uint32_t block_amax[kRunsPerThread];
  const Amax amax = FindAmaxes(job, tile, input, !HasFloatScales(kFormat), block_amax);
  if (kFormat == Format::kFp8Row && params.long_row_amax != nullptr) {
    const uint32_t row_amax =
        device::Load(params.long_row_amax + block - tile.corner().col / kLongestTiledRow);
    QMM_UNROLL
    for (uint32_t& bits : block_amax) bits = row_amax;
  } else if (kFormat != Format::kFp8Tensor) {
    ShareMaxima<kFormat>(tile, block_amax);
  }

  const auto inside = [&](Position at) { return at.row < tile.end_row() && at.col < cols; };
  const auto divisor = [&](float scale) { return IsNvFp4(kFormat) ? scale * tensor_scale : scale; };
  // One-byte scales lie alike beside either form of codes, and a constant spares the tests for it.
  const Form form = kWritesCodes && !HasFloatScales(kFormat) ? Form::kCodes : params.form;
  const auto store = [&](Position at, const RunCodes<kFormat>& codes, BlockScale scale) {
    StoreScale<kFormat>(job, form, at, cols, scale, tensor_scale);
    if constexpr (kWritesCodes) {
      StoreRun<kCodeBits<kFormat>>(job.output, at, cols, codes);
    } else if (params.form == Form::kStagedValues) {
      StoreValues(job.output, DType::kBF16, at, cols,
                  Decode(codes, WideningFactor<kFormat>(scale.value)));
    } else {
      const DType dtype = kBits == 32 ? DType::kF32 : job.is_f16 ? DType::kF16 : DType::kBF16;
      StoreValues(job.output, dtype, at, cols,
                  Saturated(Decode(codes, divisor(scale.value)), dtype));
    }
  };

  uint32_t peak = 0;
  QMM_UNROLL
  for (const uint32_t bits : block_amax) peak = MaxBits(peak, bits);
  const bool quick = amax.non_finite_count == 0 && !job.stochastic &&
                     EncodesQuickly<kFormat>(FromBits(peak), tensor_scale);

  if (quick && HasWholeRuns(cols)) [[likely]] {
    QMM_UNROLL
    for (int turn = 0; turn < kRunsPerThread; ++turn) {
      const Position at = tile.PositionOf(RunIndex(turn));
      if (!inside(at)) continue;
      const BlockScale scale =
          FiniteScaleOf<kFormat>(job, FromBits(block_amax[turn]), tensor_scale);
      const RunValues x = Unpack(input.runs[turn], job.is_f16);
      store(at, EncodeQuickly<kFormat, kBits>(x, divisor(scale.value)), scale);
    }
  } else {
    // Reads each run again, so that this path needs no more registers than the quick one.
    QMM_NO_UNROLL
    for (int turn = 0; turn < kRunsPerThread; ++turn) {
      const Position at = tile.PositionOf(RunIndex(turn));
      const BlockScale scale = ScaleOf<kFormat>(job, FromBits(ShiftOut(block_amax)), tensor_scale);
      if (!inside(at)) continue;
      const RunValues x = Unpack(LoadRun<kBits>(job.input, at, job.tiling.cols), job.is_f16);
      RunCodes<kFormat> codes = {};
      if (quick) {
        codes = EncodeQuickly<kFormat, kBits>(x, divisor(scale.value));
      } else if (!IsNan(scale.value)) {
        codes = EncodeGenerally<kFormat>(x, divisor(scale.value), job.stochastic, job.seed,
                                         int64_t{at.row} * job.tiling.cols + at.col);
      }
      store(at, codes, scale);
    }
  }

  if (params.stats == nullptr) return;
  if (amax.non_finite_count > 0) device::AtomicAdd(&tally->non_finite_count, amax.non_finite_count);
  const bool amax_known = HasTensorScale(kFormat) && !job.has_static_scale;
  if (!amax_known) RaiseToBlockMax(&tally->amax_bits, amax.bits);
}

template <Format kFormat>
absl::Status LaunchFor(NativeStream stream, const QuantizeParams& params) {
  const auto f32 = HoldsCodes(params.form) ? QuantizeKernel<kFormat, 32, true>
                                           : QuantizeKernel<kFormat, 32, false>;
  const auto half = HoldsCodes(params.form) ? QuantizeKernel<kFormat, 16, true>
                                            : QuantizeKernel<kFormat, 16, false>;
  return device::Launch(params.f32_input ? f32 : half, stream, params.table.tiles, kTileThreads,
                        params);
}

}  // namespace

absl::Status LaunchQuantize(NativeStream stream, const QuantizeParams& params) {
  switch (params.format) {
    case Format::kFp8Tensor:
      return LaunchFor<Format::kFp8Tensor>(stream, params);
    case Format::kFp8Row:
      return LaunchFor<Format::kFp8Row>(stream, params);
    case Format::kFp8_1x128:
      return LaunchFor<Format::kFp8_1x128>(stream, params);
    case Format::kFp8_128x128:
      return LaunchFor<Format::kFp8_128x128>(stream, params);
    case Format::kMxFp8:
      return LaunchFor<Format::kMxFp8>(stream, params);
    case Format::kMxFp4:
      return LaunchFor<Format::kMxFp4>(stream, params);
    case Format::kNvFp4:
      return LaunchFor<Format::kNvFp4>(stream, params);
    case Format::kNvFp4_16x16:
      return LaunchFor<Format::kNvFp4_16x16>(stream, params);
    case Format::kDense:
      break;
  }
  return absl::InvalidArgumentError("no format to quantize to");
}

}  // namespace qmm::gpu
