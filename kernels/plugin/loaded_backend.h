// A plugin's table of C functions as a qmm::Backend.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/plugin/backend.h"
#include "qmm/plugin.h"

namespace qmm {

// Starts the back end, checks that it has the entry points that its description calls for, and
// stands in for the optional ones that it lacks.
absl::StatusOr<std::unique_ptr<Backend>> StartBackend(const QmmBackendApi& api,
                                                      const PluginArgs& args);

}  // namespace qmm
