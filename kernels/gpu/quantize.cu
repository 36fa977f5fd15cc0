// The fused amax-and-quantize kernel, for every format. A block reads its tile once into registers,
// finds each scale block's amax there, and writes codes, or the values that they stand for.
#include "kernels/formats/scale.h"
#include "kernels/gpu/amax.cuh"
#include "kernels/gpu/encode.cuh"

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

struct BlockScale {
  float value;  // without NVFP4's global scale
  uint8_t code;
};

// For the one-byte scales, `amax` is infinite if the block holds anything non-finite.
template <Format kFormat>
QMM_DEVICE BlockScale ScaleOf(const QuantizeJob& job, float amax, float tensor_scale) {
  if (kFormat == Format::kFp8Tensor) return {tensor_scale, 0};
  if (HasFloatScales(kFormat)) return {Fp8Scale(amax, job.scale_option), 0};
  uint8_t code =
      IsMx(kFormat) ? MxBlockScale(kFormat, amax, job.rule) : NvFp4BlockScale(amax, tensor_scale);
  if (!IsFinite(amax)) code = NanScale(kFormat);
  return {DecodeScale(kFormat, code), code};
}

// The thread that holds a block's first run writes its scale.
template <Format kFormat>
QMM_DEVICE void StoreScale(const QuantizeJob& job, Form form, Position at, int cols,
                           BlockScale scale, float tensor_scale) {
  auto* floats = static_cast<float*>(job.scales);
  if (HasTensorScale(kFormat) && IsStaged(form)) {
    if (at.col == 0) device::Store(floats + at.row, tensor_scale);
  } else if (!HoldsCodes(form)) {
    return;
  } else if constexpr (BlockCols(kFormat) == kWholeAxis) {
    if (at.col == 0 && (kFormat == Format::kFp8Row || at.row == 0)) {
      device::Store(floats + at.row, scale.value);
    }
  } else {
    constexpr uint32_t kRows = BlockRows(kFormat);
    constexpr uint32_t kCols = BlockCols(kFormat);
    if (at.row % kRows != 0 || at.col % kCols != 0) return;
    const uint64_t index = uint64_t{at.row / kRows} * ((cols + kCols - 1) / kCols) + at.col / kCols;
    if (HasFloatScales(kFormat)) {
      device::Store(floats + index, scale.value);
    } else {
      device::Store(static_cast<uint8_t*>(job.scales) + index, scale.code);
    }
  }
}

// kBits is the width of an input element. Fake quantization and widening get kernels of their own,
// which keeps their registers out of the one that writes codes.
template <Format kFormat, int kBits, bool kWritesCodes>
QMM_KERNEL(kTileThreads, kBits == 16 && kWritesCodes ? 4 : 2)
void QuantizeKernel(QMM_PARAMS(QuantizeParams) params) {
  const uint32_t block = device::BlockIndex();
  const int segment = params.table.Find(block);
  const QuantizeJob& job = params.table.segments[segment];
  Tally* tally = params.tallies + segment;
  const int cols = OutputCols(params.form, job.tiling.cols);
  const Tile tile(job.tiling, cols, kLogQuantizeRuns, block);
  device::AwaitEarlierKernels();

  const TileInput<kBits> input(job, tile);
  float tensor_scale = 1.0f;
  if (HasTensorScale(kFormat)) {
    tensor_scale =
        job.has_static_scale
            ? job.scale_option
            : TensorScale(kFormat, FromBits(device::Load(&tally->amax_bits)), job.scale_option);
  }

  uint32_t block_amax[kRunsPerThread];
  uint32_t thread_amax = 0;
  int non_finite_count = 0;
  QMM_UNROLL
  for (int turn = 0; turn < kRunsPerThread; ++turn) {
    const RunAmax amax = FindAmax(input.runs[turn], job.is_f16);
    const bool spoiled = !HasFloatScales(kFormat) && amax.non_finite_count > 0;
    block_amax[turn] = spoiled ? kF32InfinityBits : amax.bits;
    thread_amax = MaxBits(thread_amax, amax.bits);
    non_finite_count += amax.non_finite_count;
  }
  if (kFormat == Format::kFp8Row && params.long_row_amax != nullptr) {
    const uint32_t* amax = params.long_row_amax + block - tile.corner().col / kLongestTiledRow;
    QMM_UNROLL
    for (uint32_t& bits : block_amax) bits = device::Load(amax);
  } else if (kFormat != Format::kFp8Tensor) {
    ShareMaxima<kFormat>(tile, block_amax);
  }

  QMM_UNROLL
  for (int turn = 0; turn < kRunsPerThread; ++turn) {
    const Position at = tile.PositionOf(RunIndex(turn));
    if (at.row >= job.tiling.rows || at.col >= cols) continue;
    const BlockScale scale = ScaleOf<kFormat>(job, FromBits(block_amax[turn]), tensor_scale);
    const float divisor = IsNvFp4(kFormat) ? scale.value * tensor_scale : scale.value;
    StoreScale<kFormat>(job, params.form, at, cols, scale, tensor_scale);

    const RunValues x = Unpack(input.runs[turn], job.is_f16);
    const bool quick =
        IsMx(kFormat) ? !IsNan(divisor) : QuickQuotientServes(FromBits(thread_amax), divisor);
    RunCodes<kFormat> codes = {};
    if (quick && non_finite_count == 0 && !job.stochastic) [[likely]] {
      codes = EncodeQuickly<kFormat>(x, divisor);
    } else if (!IsNan(divisor)) {
      codes = EncodeGenerally<kFormat>(x, divisor, job.stochastic ? &job.seed : nullptr,
                                       int64_t{at.row} * job.tiling.cols + at.col);
    }

    if constexpr (kWritesCodes) {
      StoreRun<kCodeBits<kFormat>>(job.output, at, cols, codes);
    } else if (kBits == 16 || params.form == Form::kStagedValues) {
      const bool staged = params.form == Form::kStagedValues;
      const DType dtype = job.is_f16 && !staged ? DType::kF16 : DType::kBF16;
      const RunValues y = Decode(codes, staged ? scale.value : divisor);
      StoreValues(job.output, dtype, at, cols, staged ? y : Saturated(y, dtype));
    } else {
      StoreValues(job.output, DType::kF32, at, cols,
                  Saturated(Decode(codes, divisor), DType::kF32));
    }
  }

  if (params.stats == nullptr) return;
  if (non_finite_count > 0) device::AtomicAdd(&tally->non_finite_count, non_finite_count);
  const bool amax_known = HasTensorScale(kFormat) && !job.has_static_scale;
  if (!amax_known) RaiseToBlockMax(&tally->amax_bits, thread_amax);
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
