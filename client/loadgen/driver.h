// Puts a workload on the server at one load, and measures it.
#pragma once

#include "client/loadgen/results.h"
#include "client/loadgen/workload.h"

namespace qmm::loadgen {

Point Measure(Workload& workload, const Settings& settings, Load load);

}  // namespace qmm::loadgen
