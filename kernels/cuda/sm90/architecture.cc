#include "kernels/cuda/sm90/architecture.h"

#include "kernels/cuda/sm90/fold.h"
#include "kernels/cuda/sm90/launchers.h"
#include "kernels/cuda/sm90/layout.h"
#include "kernels/cuda/sm90/tiles.h"
#include "kernels/formats/activation.h"

namespace qmm::cuda {
namespace {

class Sm90Architecture final : public gpu::Architecture {
 public:
  bool RunsOn(const gpu::Device& device) const override { return device.architecture == "sm_90"; }
  std::string_view Requirement() const override { return "sm_90 (H100, H200)"; }

  bool WidensActivations(const gpu::GemmShape& shape) const override {
    return IsMixed(shape.pair) && !Folds(shape);
  }
  int DecodeRows(FormatPair pair) const override { return IsMixed(pair) ? kDecodeRows : 0; }

  int64_t PackedWeightsBytes(Format format, int64_t n, int64_t k) const override {
    return WeightsLayout(format, n, k).bytes;
  }

  std::vector<float> FoldScales(const Matrix& source) const override {
    return cuda::FoldScales(source);
  }

  absl::Status PackWeights(gpu::NativeStream stream, const Matrix& source,
                           void* packed) const override {
    return LaunchPack(stream, source, packed);
  }

  absl::Status Gemm(gpu::NativeStream stream, const gpu::Device& device, gpu::Arena& /*scratch*/,
                    const gpu::GemmCall& call) const override {
    const gpu::GemmShape& shape = call.shape;
    if (!IsMixed(shape.pair)) {
      return LaunchFp8Gemm(stream, call, ChooseFp8Tile(shape, device.compute_units));
    }
    const int splits = call.decode ? DecodeSplits(shape.pair.weights, shape.n, shape.k) : 1;
    if (Folds(shape)) {
      return LaunchFoldedGemm(stream, call,
                              ChooseFoldedTile(shape, call.decode, device.compute_units), splits);
    }
    return LaunchMixedGemm(stream, call, ChooseMixedTile(shape, call.decode, device.compute_units),
                           splits);
  }

  int GroupTileRows(FormatPair up, FormatPair down, int64_t rows, int experts) const override {
    return ChooseGroupTileRows(up, down, rows, experts);
  }

  // A slice of weights must start at a whole slice, so a matrix's second half must too.
  bool FusesActivation(GatePacking packing, int64_t hidden_cols) const override {
    return IsGated(packing) && (packing != GatePacking::kHalves || hidden_cols % kSliceRows == 0);
  }

  absl::Status GroupedGemm(gpu::NativeStream stream, const gpu::Device& /*device*/,
                           const gpu::GroupedGemmCall& call) const override {
    return LaunchGroupedGemm(stream, call, GroupedTileFor(call.shape.pair, call.tile_rows));
  }
};

}  // namespace

const gpu::Architecture& Sm90() {
  static const Sm90Architecture architecture;
  return architecture;
}

}  // namespace qmm::cuda
