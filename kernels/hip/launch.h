// Kernel launches through the HIP runtime.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/gpu/runtime.h"

namespace qmm::hip {

// For a kernel with one parameter.
absl::Status Launch(const void* kernel, gpu::NativeStream stream, uint32_t blocks, int threads,
                    const void* params);

}  // namespace qmm::hip
