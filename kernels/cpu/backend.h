// The back end that runs on the processor.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/plugin/backend.h"

namespace qmm::cpu {

// `threads` defaults to UsableCpus, and `simd` to the first of SupportedKernels.
absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const PluginArgs& args);

}  // namespace qmm::cpu
