// Products that, on 132 multiprocessors, reach every tile of the cuda back end's Hopper kernels.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace qmm::conformance {

struct TileShape {
  int64_t n;
  std::vector<int64_t> heights;
};

inline constexpr int64_t kTileShapesK = 1100;

// For every N too. Calls of up to 64 rows may have an order of sums of their own.
inline constexpr std::array<int64_t, 5> kDecodeHeights = {5, 16, 17, 33, 64};

inline std::vector<TileShape> TileShapes() {
  return {{1000, {65, 193, 257, 385, 833, 897, 1025, 1537, 1793, 2049, 2305, 3329}},
          {4504, {65, 129, 193, 257, 513, 673, 1537}},
          {7000, {65, 97, 129, 161, 257, 321, 449, 513, 1537, 1793, 2049, 3585}},
          {12400, {65, 97, 129, 193, 641}},
          {28008, {65, 513}}};
}

}  // namespace qmm::conformance
