#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "absl/status/status.h"

namespace qmm::cuda {

// `action` completes "cannot ...". The codes are those of kernels/gpu/runtime.h.
absl::Status ToStatus(cudaError_t error, std::string_view action);

}  // namespace qmm::cuda
