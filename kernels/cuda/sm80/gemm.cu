// The GEMM kernel's instances: one for each tile and each way of widening weights.
#include <array>
#include <utility>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/sm80/gemm.cuh"
#include "kernels/cuda/sm80/launchers.h"

namespace qmm::cuda::sm80 {
namespace {

template <typename Block>
absl::Status LaunchBlocks(gpu::NativeStream stream, const GemmParams& params) {
  const int teams = Block::TeamsFor(params.splits);
  return Launch(reinterpret_cast<const void*>(GemmKernel<Block>), stream,
                {.blocks = params.blocks(),
                 .threads = teams * Block::kTeamThreads,
                 .shared_bytes = teams * static_cast<int>(sizeof(typename Block::TeamMemory))},
                &params);
}

template <Format kFormat, size_t... kIndices>
constexpr auto Launchers(std::index_sequence<kIndices...>) {
  return std::array{LaunchBlocks<GemmBlock<kFormat, kIndices>>...};
}

}  // namespace

absl::Status LaunchGemm(gpu::NativeStream stream, Format weights, int tile,
                        const GemmParams& params) {
  using enum Format;
  constexpr auto kEveryTile = std::make_index_sequence<kTiles.size()>();
  auto launchers = Launchers<kFp8Row>(kEveryTile);
  if (weights == kFp8_128x128) launchers = Launchers<kFp8_128x128>(kEveryTile);
  if (weights == kMxFp8) launchers = Launchers<kMxFp8>(kEveryTile);
  if (weights == kMxFp4) launchers = Launchers<kMxFp4>(kEveryTile);
  if (IsNvFp4(weights)) launchers = Launchers<kNvFp4>(kEveryTile);
  return launchers[tile](stream, params);
}

}  // namespace qmm::cuda::sm80
