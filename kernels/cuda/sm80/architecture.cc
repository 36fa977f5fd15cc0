#include "kernels/cuda/sm80/architecture.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/cuda/sm80/launchers.h"
#include "kernels/cuda/sm80/layout.h"
#include "kernels/cuda/sm80/scheduler.h"
#include "kernels/cuda/sm80/tiles.h"

namespace qmm::cuda {
namespace {

class Sm80Architecture final : public gpu::Architecture {
 public:
  bool RunsOn(const gpu::Device& device) const override {
    int capability = 0;
    return absl::SimpleAtoi(absl::StripPrefix(device.architecture, "sm_"), &capability) &&
           capability >= 80;
  }
  std::string_view Requirement() const override { return "sm_80 or later"; }

  bool WidensActivations(const gpu::GemmShape& /*shape*/) const override { return true; }
  int DecodeRows(FormatPair /*pair*/) const override { return sm80::kDecodeRows; }

  int64_t PackedWeightsBytes(Format format, int64_t n, int64_t k) const override {
    return sm80::WeightsLayout(format, n, k).bytes;
  }

  absl::Status PackWeights(gpu::NativeStream stream, const Matrix& source,
                           void* packed) const override {
    return sm80::LaunchPack(stream, source, packed);
  }

  absl::Status Gemm(gpu::NativeStream stream, const gpu::Device& device, gpu::Arena& /*scratch*/,
                    const gpu::GemmCall& call) const override {
    const int splits = call.decode ? sm80::DecodeSplits(call.shape.n) : 1;
    const int tile = sm80::ChooseTile(call.shape, splits, device.compute_units);
    sm80::GemmParams params = sm80::ParamsOf(call.shape, sm80::kTiles[tile], splits);
    params.a = call.a;
    params.output = call.output;
    params.output_dtype = call.output_dtype;
    params.weights = call.weights;
    params.row_outputs = call.row_outputs;
    return sm80::LaunchGemm(stream, call.shape.pair.weights, tile, params);
  }

  int GroupTileRows(FormatPair /*up*/, FormatPair /*down*/, int64_t rows,
                    int experts) const override {
    return sm80::ChooseGroupTileRows(rows, experts);
  }

  absl::Status GroupedGemm(gpu::NativeStream stream, const gpu::Device& /*device*/,
                           const gpu::GroupedGemmCall& call) const override {
    const int tile = sm80::GroupedTileFor(call.tile_rows);
    sm80::GemmParams params = sm80::ParamsOf(call.shape, sm80::kTiles[tile], /*splits=*/1);
    params.row_tiles = call.max_tiles;
    params.a = call.a;
    params.output = call.output;
    params.output_dtype = call.output_dtype;
    params.tiles = call.tiles;
    params.tile_count = call.tile_count;
    params.source_rows = call.source_rows;
    params.experts = call.weights;
    params.matrices = call.matrices;
    return sm80::LaunchGemm(stream, call.shape.pair.weights, tile, params);
  }
};

}  // namespace

const gpu::Architecture& Sm80() {
  static const Sm80Architecture architecture;
  return architecture;
}

}  // namespace qmm::cuda
