// The real kernels with one fault each. CMakeLists.txt has the edits that make them.
#pragma once

#include "absl/status/status.h"
#include "kernels/gpu/gemm.h"
#include "kernels/gpu/row_kernels.h"

namespace qmm::mutants {

// The FP8 ping-pong GEMM.
absl::Status ZeroScale(const gpu::GemmCall& call);
absl::Status LaxLoadWait(const gpu::GemmCall& call);
absl::Status LaxReadWait(const gpu::GemmCall& call);
absl::Status MissingBarrier(const gpu::GemmCall& call);
absl::Status OneSidedSwizzle(const gpu::GemmCall& call);
absl::Status WeakSwizzle(const gpu::GemmCall& call);

}  // namespace qmm::mutants

namespace qmm::gpu {

absl::Status LaunchQuantizeWithEarlyReturn(NativeStream stream, const QuantizeParams& params);

}  // namespace qmm::gpu
