#include "kernels/cuda/sm90/divisor.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

namespace qmm::cuda {
namespace {

// The error grows with the dividend, and shows first just below a multiple of the divisor.
TEST(Divisor, AgreesWithDivisionUpToTheLargestDividend) {
  constexpr uint32_t kLargest = INT32_MAX;
  std::vector<uint32_t> values = {kLargest, kLargest + 1};
  for (uint32_t value = 1; value < 5000; ++value) values.push_back(value);
  for (int bit = 13; bit < 31; ++bit) {
    values.insert(values.end(), {(1u << bit) - 1, 1u << bit, (1u << bit) + 1});
  }
  for (const uint32_t value : values) {
    const uint32_t last_multiple = kLargest / value * value;
    for (uint32_t dividend : {0u, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
      dividend &= kLargest;
      ASSERT_EQ(dividend / Divisor(value), dividend / value) << dividend << " / " << value;
      ASSERT_EQ(dividend % Divisor(value), dividend % value) << dividend << " % " << value;
    }
  }
}

}  // namespace
}  // namespace qmm::cuda
