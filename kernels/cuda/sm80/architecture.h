#pragma once

#include "kernels/gpu/gemm.h"

namespace qmm::cuda {

// The kernels for compute capability 8.0 and later, on mma.sync and cp.async.
const gpu::Architecture& Sm80();

}  // namespace qmm::cuda
