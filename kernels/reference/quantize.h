// Quantize and Dequantize, written for clarity. Every back end must give these bits.
#pragma once

#include "kernels/formats/matrix.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::reference {

// `options` are valid for their format.
HostMatrix Quantize(const Matrix& dense, const QuantizeOptions& options,
                    QuantizeStats* stats = nullptr);

HostMatrix Dequantize(const Matrix& quantized, DType dtype);

}  // namespace qmm::reference
