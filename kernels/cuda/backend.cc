// The cuda back end: the shared GPU code over Hopper's GEMMs.
#include "kernels/gpu/backend.h"

#include "kernels/cuda/gemms.h"
#include "kernels/cuda/tiles.h"
#include "kernels/plugin/export.h"

namespace qmm::gpu::arch {

// Hopper has no block-scaled or FP4 arithmetic, and a code times its one-byte scale is exact in
// BF16.
bool WidensActivations(FormatPair pair) { return !HasFloatScales(pair.activations); }

int DecodeRows(FormatPair pair) { return WidensActivations(pair) ? cuda::kDecodeRows : 0; }

absl::Status Gemm(NativeStream stream, const Device& device, const GemmCall& call) {
  const GemmShape& shape = call.shape;
  if (!WidensActivations(shape.pair)) {
    return cuda::LaunchFp8Gemm(stream, call, cuda::ChooseFp8Tile(shape, device.compute_units));
  }
  return cuda::LaunchMixedGemm(
      stream, call, cuda::ChooseMixedTile(shape, call.decode, device.compute_units),
      call.decode ? cuda::DecodeSplits(shape.pair.weights, shape.n, shape.k) : 1);
}

}  // namespace qmm::gpu::arch

QMM_EXPORT_BACKEND("cuda", qmm::gpu::CreateBackend, "device")
