// The entry points of the portable kernels.
#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/sm80/scheduler.h"
#include "kernels/gpu/gemm.h"

namespace qmm::cuda::sm80 {

absl::Status LaunchPack(gpu::NativeStream stream, const Matrix& source, void* packed);

// `tile` indexes kTiles.
absl::Status LaunchGemm(gpu::NativeStream stream, Format weights, int tile,
                        const GemmParams& params);

}  // namespace qmm::cuda::sm80
