// The entry points of Hopper's kernels. `tile` indexes the kernel's table in tiles.h.
#pragma once

#include "absl/status/status.h"
#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

absl::Status LaunchPack(gpu::NativeStream stream, const Matrix& source, void* packed);

absl::Status LaunchFp8Gemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile);
absl::Status LaunchMixedGemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile,
                             int splits);
absl::Status LaunchFoldedGemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile,
                              int splits);
absl::Status LaunchGroupedGemm(gpu::NativeStream stream, const gpu::GroupedGemmCall& call,
                               int tile);

}  // namespace qmm::cuda
