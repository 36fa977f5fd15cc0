// Converts between dense types: gathers BF16 activations, and scatters a batch's float32 products
// to their requests with each one's bias and output type. A thread has one run.
#include "kernels/gpu/row_kernels.h"
#include "kernels/gpu/run.cuh"

namespace qmm::gpu {
namespace {

QMM_KERNEL(kTileThreads, 4)
void ConvertKernel(QMM_PARAMS(ConvertParams) params) {
  const ConvertJob& job = params.table.segments[params.table.Find(device::BlockIndex())];
  const int cols = OutputCols(params.form, job.tiling.cols);
  const Position at = Tile(job.tiling, cols, kLogTileThreads, device::BlockIndex())
                          .PositionOf(device::ThreadIndex());
  device::AwaitEarlierKernels();
  if (at.row >= job.tiling.rows || at.col >= cols) return;

  RunValues x = LoadValues(job.input, job.input_dtype, at, job.tiling.cols);
  if (job.bias != nullptr) {
    const RunValues bias = LoadValues(job.bias, job.bias_dtype, {0, at.col}, job.tiling.cols);
    QMM_UNROLL
    for (int i = 0; i < kRunLength; ++i) x.value[i] += bias.value[i];
  }
  StoreValues(job.output, job.output_dtype, at, cols, x);
}

}  // namespace

absl::Status LaunchConvert(NativeStream stream, const ConvertParams& params) {
  return device::Launch(ConvertKernel, stream, params.table.tiles, kTileThreads, params);
}

}  // namespace qmm::gpu
