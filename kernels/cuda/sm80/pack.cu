// Rearranges weights from the wire's layout into that of layout.h.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/sm80/launchers.h"
#include "kernels/cuda/sm80/layout.h"

namespace qmm::cuda::sm80 {
namespace {

constexpr int kThreads = 256;

struct PackParams {
  Matrix source;
  WeightsLayout layout;
  uint32_t* packed;
};

// A thread makes one word.
QMM_KERNEL(kThreads, 4)
void PackKernel(QMM_PARAMS(PackParams) params) {
  const int64_t index = int64_t{gpu::device::BlockIndex()} * kThreads + gpu::device::ThreadIndex();
  if (index >= params.layout.bytes / 4) return;
  params.packed[index] = PackedWord(params.source, params.layout, index);
}

}  // namespace

absl::Status LaunchPack(gpu::NativeStream stream, const Matrix& source, void* packed) {
  const PackParams params = {
      source, {source.format, source.rows, source.cols}, static_cast<uint32_t*>(packed)};
  return gpu::device::Launch(PackKernel, stream, CeilDiv(params.layout.bytes / 4, kThreads),
                             kThreads, params);
}

}  // namespace qmm::cuda::sm80
