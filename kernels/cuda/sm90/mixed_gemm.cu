// The mixed kernels for a single product.
#include <array>
#include <utility>

#include "kernels/cuda/sm90/launchers.h"
#include "kernels/cuda/sm90/mixed_gemm.cuh"

namespace qmm::cuda {
namespace {

template <Format kFormat, int kTile>
absl::Status LaunchTile(gpu::NativeStream stream, const gpu::GemmCall& call, int splits) {
  if constexpr (!Fits(kMixedTiles[kTile], kFormat)) {
    return absl::InternalError("the tile is too tall for these weights");
  } else {
    return LaunchDenseTransposed<MixedConfig<kMixedTiles, kTile, kFormat>>(stream, call, splits);
  }
}

template <Format kFormat, size_t... kTiles>
constexpr auto Launchers(std::index_sequence<kTiles...>) {
  return std::array{LaunchTile<kFormat, kTiles>...};
}

}  // namespace

absl::Status LaunchMixedGemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile,
                             int splits) {
  return WithMixedFormat(call.shape.pair.weights, [&](auto format) {
    return Launchers<format()>(std::make_index_sequence<kMixedTiles.size()>())[tile](stream, call,
                                                                                     splits);
  });
}

}  // namespace qmm::cuda
