// The back end that CUDA and HIP share. Each links it with its own definitions of runtime.h and
// gemm.h, and with the row kernels compiled over its own device header.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/plugin/backend.h"

namespace qmm::gpu {

// The one argument is `device`, an ordinal; 0 by default.
absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const PluginArgs& args);

}  // namespace qmm::gpu
