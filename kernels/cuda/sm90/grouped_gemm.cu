// All three kernels, for a layer of experts.
#include <array>
#include <utility>

#include "kernels/cuda/sm90/folded_gemm.cuh"
#include "kernels/cuda/sm90/fp8_gemm.cuh"
#include "kernels/cuda/sm90/grouped.cuh"
#include "kernels/cuda/sm90/launchers.h"
#include "kernels/cuda/sm90/mixed_gemm.cuh"

namespace qmm::cuda {
namespace {

template <bool kBlockScaled, size_t... kTiles>
constexpr auto Fp8Launchers(std::index_sequence<kTiles...>) {
  return std::array{LaunchGrouped<Fp8Config<kGroupedFp8Tiles, kTiles, kBlockScaled, 2>>...};
}

template <size_t... kTiles>
constexpr auto FoldedLaunchers(std::index_sequence<kTiles...>) {
  return std::array{LaunchGrouped<FoldedConfig<kGroupedMixedTiles, kTiles, false>>...};
}

template <Format kFormat, int kTile>
absl::Status LaunchMixedTile(gpu::NativeStream stream, const gpu::GroupedGemmCall& call) {
  if constexpr (!Fits(kGroupedMixedTiles[kTile], kFormat)) {
    return absl::InternalError("the tile is too tall for these weights");
  } else {
    return LaunchGrouped<MixedConfig<kGroupedMixedTiles, kTile, kFormat>>(stream, call);
  }
}

template <Format kFormat, size_t... kTiles>
constexpr auto MixedLaunchers(std::index_sequence<kTiles...>) {
  return std::array{LaunchMixedTile<kFormat, kTiles>...};
}

}  // namespace

absl::Status LaunchGroupedGemm(gpu::NativeStream stream, const gpu::GroupedGemmCall& call,
                               int tile) {
  const Format weights = call.shape.pair.weights;
  if (!IsMixed(call.shape.pair)) {
    constexpr auto kTiles = std::make_index_sequence<kGroupedFp8Tiles.size()>();
    return (weights == Format::kFp8_128x128 ? Fp8Launchers<true>(kTiles)
                                            : Fp8Launchers<false>(kTiles))[tile](stream, call);
  }
  static constexpr auto kTiles = std::make_index_sequence<kGroupedMixedTiles.size()>();
  if (Folds(call.shape)) return FoldedLaunchers(kTiles)[tile](stream, call);
  return WithMixedFormat(
      weights, [&](auto format) { return MixedLaunchers<format()>(kTiles)[tile](stream, call); });
}

}  // namespace qmm::cuda
