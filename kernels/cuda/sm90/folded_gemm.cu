// The folded kernels for a single product.
#include <array>
#include <utility>

#include "kernels/cuda/sm90/folded_gemm.cuh"
#include "kernels/cuda/sm90/launchers.h"

namespace qmm::cuda {
namespace {

template <size_t... kTiles>
constexpr auto Launchers(std::index_sequence<kTiles...>) {
  return std::array{LaunchDenseTransposed<FoldedConfig<kFoldedTiles, kTiles, true>>...};
}

}  // namespace

absl::Status LaunchFoldedGemm(gpu::NativeStream stream, const gpu::GemmCall& call, int tile,
                              int splits) {
  return Launchers(std::make_index_sequence<kFoldedTiles.size()>())[tile](stream, call, splits);
}

}  // namespace qmm::cuda
