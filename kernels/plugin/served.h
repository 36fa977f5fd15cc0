// Whether a back end serves a format, as an error that a client can act on.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "kernels/plugin/backend.h"

namespace qmm {

// Such as "bf16 x fp8_row".
std::string PairName(FormatPair pair);

// Each fails with UNIMPLEMENTED and the list of what is served.
absl::Status CheckServed(const BackendInfo& info, Format format);
absl::Status CheckServed(const BackendInfo& info, FormatPair pair);
// Whether any served pair has weights of this format.
absl::Status CheckServedWeights(const BackendInfo& info, Format weights);

}  // namespace qmm
