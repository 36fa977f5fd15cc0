// Puts a workload on the server at one load, and measures it.
#pragma once

#include <atomic>

#include "client/loadgen/results.h"
#include "client/loadgen/workload.h"

namespace qmm::loadgen {

// Ends the measurement early when set. A signal handler may set it.
inline std::atomic<bool> interrupted = false;

Point Measure(Workload& workload, const Settings& settings, Load load);

}  // namespace qmm::loadgen
