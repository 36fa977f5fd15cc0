// Rearranges weights from the wire's layout into that of layout.h.
#include "kernels/base/status_macros.h"
#include "kernels/cuda/sm90/launchers.h"
#include "kernels/cuda/sm90/layout.h"
#include "kernels/gpu/run.cuh"

namespace qmm::cuda {
namespace {

constexpr int kThreads = 256;

struct PackParams {
  Matrix source;
  WeightsLayout layout;
  uint8_t* packed;  // zeroed
};

// Zero past the end of the row.
QMM_DEVICE uint8_t ScaleAt(const Matrix& source, int row, int col) {
  if (col >= source.cols) return 0;
  const int64_t index = row / BlockRows(source.format) * ScaleCols(source.format, source.cols) +
                        col / BlockCols(source.format);
  return static_cast<const uint8_t*>(source.scales.data)[index];
}

// Scatters a run's codes, two at a time.
QMM_DEVICE void PackFp4Run(const PackParams& params, gpu::Position at) {
  const Matrix& source = params.source;
  if (IsNvFp4(source.format) && DecodeE4M3(ScaleAt(source, at.row, at.col)) == 0.0f) return;
  const auto codes = gpu::LoadRun<4>(source.values.data, at, static_cast<int>(source.cols));
  auto* group = reinterpret_cast<uint32_t*>(
      params.packed + params.layout.RowIndex(at.col / kStepK, at.row & ~15) * (kStepK / 2));
  const int place = Fp4PairInWord(at.row, at.col);
  QMM_UNROLL
  for (int pair = 0; pair < 8; ++pair) {
    const uint32_t two = codes.word[pair / 4] >> pair % 4 * 8;
    // The word's other bits come from three other runs.
    atomicOr(&group[Fp4Chunk(at.row % 8, pair) * 4 + at.col % kStepK / 32],
             PackFp4Half(two & 0xF, place) | PackFp4Half(two >> 4 & 0xF, place) << 16);
  }
}

// A thread has one run of 16 codes.
QMM_KERNEL(kThreads, 4)
void PackKernel(QMM_PARAMS(PackParams) params) {
  const Matrix& source = params.source;
  const WeightsLayout& layout = params.layout;
  const int64_t run = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int runs_per_row = layout.steps * (kStepK / gpu::kRunLength);
  gpu::device::GridDependencyWait();
  if (run >= source.rows * runs_per_row) return;
  const gpu::Position at = {static_cast<int>(run / runs_per_row),
                            static_cast<int>(run % runs_per_row * gpu::kRunLength)};
  const int64_t row_index = layout.RowIndex(at.col / kStepK, at.row);

  if (IsFp4(source.format)) {
    PackFp4Run(params, at);
  } else {
    auto* chunks = reinterpret_cast<gpu::Words<4>*>(params.packed + row_index * kStepK);
    chunks[(at.col % kStepK / 16) ^ (at.row % 8)] =
        gpu::LoadRun<8>(source.values.data, at, static_cast<int>(source.cols));
  }

  if (HasFloatScales(source.format) || at.col % BlockCols(source.format) != 0 ||
      at.row % BlockRows(source.format) != 0) {
    return;
  }
  const uint8_t scale = ScaleAt(source, at.row, at.col);
  params.packed[layout.scales_offset +
                (row_index >> layout.scale_row_shift) * StepScaleBytes(source.format) +
                at.col % kStepK / BlockCols(source.format)] =
      IsNvFp4(source.format) ? PackNvFp4Scale(scale) : scale;
}

}  // namespace

absl::Status LaunchPack(gpu::NativeStream stream, const Matrix& source, void* packed) {
  const PackParams params = {
      source, {source.format, source.rows, source.cols}, static_cast<uint8_t*>(packed)};
  QMM_RETURN_IF_ERROR(gpu::runtime::Zero(stream, packed, params.layout.bytes));
  if (source.format == Format::kFp8_128x128) {
    QMM_RETURN_IF_ERROR(gpu::runtime::Copy(stream, params.packed + params.layout.scales_offset,
                                           source.scales.data, source.scale_bytes()));
  }
  const int64_t runs = source.rows * RoundUp(source.cols, kStepK) / gpu::kRunLength;
  return gpu::device::Launch(PackKernel, stream, CeilDiv(runs, kThreads), kThreads, params);
}

}  // namespace qmm::cuda
