// Folding MXFP4's block scales into E4M3 codes, so that FP8 activations can multiply those weights
// on the FP8 tensor cores. The idea is Humming's.
//
// An FP4 code times a power of two is a normal E4M3 number for twelve of those powers. So a row
// folds exactly if the scales of its nonzero blocks are within 2^11 of the largest. What is common
// to them, the row's *fold scale*, multiplies the sum.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/formats/codec.h"
#include "kernels/formats/matrix.h"

namespace qmm::cuda {

// The powers of two that a folded code may carry.
inline constexpr int kLeastFoldedExponent = -5;
inline constexpr int kGreatestFoldedExponent = 6;

// Each row's fold scale; or none, unless `weights` is MXFP4 and all its rows fold. `weights` is in
// host memory.
std::vector<float> FoldScales(const Matrix& weights);

// The E4M3 codes of FP4's eight magnitudes under one block scale, a byte for each.
struct FoldTable {
  uint32_t low;
  uint32_t high;
};

// Makes a row's tables with one multiply-add for each word. Magnitude 0 stays zero under any scale,
// so a block of zeros may have one that is out of range.
class FoldTables {
 public:
  constexpr explicit FoldTables(float fold_scale)
      : at_zero_{kUnscaled.low - (ToBits(fold_scale) >> 23) * kDoubling.low,
                 kUnscaled.high - (ToBits(fold_scale) >> 23) * kDoubling.high} {}

  constexpr FoldTable For(uint32_t e8m0) const {
    return {at_zero_.low + e8m0 * kDoubling.low, at_zero_.high + e8m0 * kDoubling.high};
  }

 private:
  static constexpr FoldTable kUnscaled = {0x3C383000, 0x4C484440};
  static constexpr FoldTable kDoubling = {0x08080800, 0x08080808};

  FoldTable at_zero_;  // modulo 2^32
};

}  // namespace qmm::cuda
