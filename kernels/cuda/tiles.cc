#include "kernels/cuda/tiles.h"

#include <algorithm>

namespace qmm::cuda {

int ChooseFp8Tile(const gpu::GemmShape& shape, int) {
  if (shape.m <= 16) return shape.n <= 4224 ? 0 : shape.n < 10000 ? 1 : 2;
  if (shape.m <= 64) return shape.n <= 4224 ? 4 : shape.n < 10000 ? 5 : 7;
  if (shape.m <= 256) return shape.n <= 4224 ? 8 : shape.n < 10000 ? 10 : 13;
  return shape.n == 6144 ? 12 : 14;
}

int ChooseMixedTile(const gpu::GemmShape& shape, bool decode, int) {
  if (shape.m <= 16) return 0;
  if (shape.m <= 64 || decode) return 2;
  return shape.m <= 256 || shape.pair.weights == Format::kFp8_128x128 ? 3 : 4;
}

int DecodeSplits(int64_t n, int64_t k) {
  return std::clamp<int64_t>(std::min(264 / CeilDiv(n, 128), k / 512), 1, 8);
}

}  // namespace qmm::cuda
