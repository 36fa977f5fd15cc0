#include "kernels/hip/gfx950/architecture.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/hip/gfx950/launchers.h"
#include "kernels/hip/gfx950/tiling.h"
#include "kernels/hip/gfx950/weights_layout.h"

namespace qmm::hip {
namespace {

class Gfx950Architecture final : public gpu::Architecture {
 public:
  explicit Gfx950Architecture(int forced_tile) : forced_tile_(forced_tile) {}

  bool RunsOn(const gpu::Device& device) const override { return device.architecture == "gfx950"; }
  std::string_view Requirement() const override {
    return "gfx950 (MI350X or MI355X) for its FP4 and scaled MFMA";
  }

  bool WidensActivations(const gpu::GemmShape& shape) const override {
    return StagesAsBF16(shape.pair.activations);
  }
  int DecodeRows(FormatPair /*pair*/) const override { return kDecodeRows; }
  int QuantizeBlocksWanted(const gpu::Device& device) const override {
    return device.compute_units;
  }

  int64_t PackedWeightsBytes(Format format, int64_t n, int64_t k) const override {
    return WeightsLayout(format, n, k).bytes;
  }

  absl::Status PackWeights(gpu::NativeStream stream, const Matrix& source,
                           void* packed) const override {
    if (source.cols > kMaxK) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the weights have ", source.cols, " columns; the gfx950 kernels take at most ", kMaxK));
    }
    return LaunchPackWeights(stream, source, packed);
  }

  absl::Status Gemm(gpu::NativeStream stream, const gpu::Device& device, gpu::Arena& scratch,
                    const gpu::GemmCall& call) const override {
    const auto [pair, m, n, k, has_fold_scales] = call.shape;
    SplitK split = {.slices = call.decode ? DecodeSlices(pair.activations, n, k) : 1};
    if (split.slices > 1) {
      QMM_ASSIGN_OR_RETURN(split.partial_sums, scratch.Take<float>(split.Floats(call.shape)));
    }
    const int tile =
        forced_tile_ != 0 ? forced_tile_ : ChooseTile(m, n, split.slices, device.compute_units);
    return LaunchGemm(stream, call, tile, split);
  }

  int GroupTileRows(FormatPair /*up*/, FormatPair /*down*/, int64_t rows,
                    int experts) const override {
    return forced_tile_ != 0 ? forced_tile_ : ChooseGroupTile(rows, experts);
  }

  absl::Status GroupedGemm(gpu::NativeStream stream, const gpu::Device& /*device*/,
                           const gpu::GroupedGemmCall& call) const override {
    return LaunchGroupedGemm(stream, call);
  }

 private:
  const int forced_tile_;
};

}  // namespace

const gpu::Architecture& Gfx950(int tile) {
  static const auto* const instances = std::apply(
      [](auto... tiles) {
        return new std::array{Gfx950Architecture(tiles)..., Gfx950Architecture(0)};
      },
      kTiles);
  return (*instances)[std::ranges::find(kTiles, tile) - kTiles.begin()];
}

}  // namespace qmm::hip
