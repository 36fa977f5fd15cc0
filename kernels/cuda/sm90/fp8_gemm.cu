// The FP8 kernels for a single product.
#include <array>
#include <utility>

#include "kernels/cuda/sm90/fp8_gemm.cuh"
#include "kernels/cuda/sm90/launchers.h"

namespace qmm::cuda {
namespace {

template <typename C>
absl::Status LaunchTile(gpu::NativeStream stream, const gpu::GemmCall& call) {
  QMM_ASSIGN_OR_RETURN(const auto scheduler, DenseScheduler<C>::Create(call, 1));
  QMM_ASSIGN_OR_RETURN(const auto epilogue, StoreEpilogue::Create(call.output, call.output_dtype,
                                                                  {call.shape.m, call.shape.n},
                                                                  call.row_outputs, C::kN));
  const bool has_light_tiles = IdleWarpgroups(C::kTile, call.shape.m) > 0;
  return LaunchGemm<C>(stream, scheduler, epilogue, has_light_tiles ? scheduler.band_height() : 1);
}

template <bool kBlockScaled, size_t... kTiles>
constexpr auto Launchers(std::index_sequence<kTiles...>) {
  return std::array{LaunchTile<Fp8Config<kFp8Tiles, kTiles, kBlockScaled, 1>>...};
}

}  // namespace

absl::Status LaunchFp8Gemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile) {
  constexpr auto kTiles = std::make_index_sequence<kFp8Tiles.size()>();
  const bool block_scaled = call.shape.pair.weights == Format::kFp8_128x128;
  return (block_scaled ? Launchers<true>(kTiles) : Launchers<false>(kTiles))[tile](stream, call);
}

}  // namespace qmm::cuda
