#include "kernels/cuda/sm90/fold.h"

#include <algorithm>

namespace qmm::cuda {
namespace {

constexpr int kBlockCols = BlockCols(Format::kMxFp4);

// Whether the first `count` codes are all zero, of either sign.
bool AreZero(const uint8_t* codes, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if ((codes[i / 2] >> i % 2 * 4 & 7) != 0) return false;
  }
  return true;
}

}  // namespace

std::vector<float> FoldScales(const Matrix& weights) {
  if (weights.format != Format::kMxFp4) return {};
  const int64_t blocks = ScaleCols(weights.format, weights.cols);
  std::vector<float> fold_scales(weights.rows);
  for (int64_t row = 0; row < weights.rows; ++row) {
    const auto* codes =
        static_cast<const uint8_t*>(weights.values.data) + row * weights.row_bytes();
    const auto* scales = static_cast<const uint8_t*>(weights.scales.data) + row * blocks;
    int least = UINT8_MAX;
    int greatest = kGreatestFoldedExponent + 1;  // keeps the fold scale a normal number
    for (int64_t block = 0; block < blocks; ++block) {
      const int scale = scales[block];
      if (scale >= least && scale <= greatest) continue;
      const int64_t col = block * kBlockCols;
      if (AreZero(codes + col / 2, std::min<int64_t>(kBlockCols, weights.cols - col))) continue;
      least = std::min(least, scale);
      greatest = std::max(greatest, scale);
    }
    if (greatest - least > kGreatestFoldedExponent - kLeastFoldedExponent) return {};
    fold_scales[row] = DecodeE8M0(greatest - kGreatestFoldedExponent);
  }
  return fold_scales;
}

}  // namespace qmm::cuda
