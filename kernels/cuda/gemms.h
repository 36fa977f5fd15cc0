// The two Hopper GEMM kernels. `tile` indexes the kernel's table in tiles.h.
#pragma once

#include "absl/status/status.h"
#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

absl::Status LaunchFp8Gemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile);

absl::Status LaunchMixedGemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile,
                             int splits);

}  // namespace qmm::cuda
