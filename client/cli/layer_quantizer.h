// Quantizes one matrix of a checkpoint through the server, a band of rows at a time.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "kernels/checkpoint/safetensors.h"
#include "qmm/client.h"

namespace qmm::cli {

// Of a dense tensor's finite elements.
float LargestMagnitude(const checkpoint::StoredTensor& dense);

// Hands `take` the bands in order. Each is whole blocks, and as near to `band_bytes` of float32 as
// that allows. A format with a tensor scale needs a static one. Returns the signal-to-noise ratio
// in decibels.
absl::StatusOr<double> QuantizeInBands(
    Client& client, const checkpoint::StoredTensor& dense, const QuantizeOptions& options,
    int64_t band_bytes, const std::function<absl::Status(const QuantizedTensor&)>& take);

}  // namespace qmm::cli
