// Division by a number that is known before a launch. A GPU has no integer divider, and the
// sequence that stands in for one takes over a hundred cycles at the start of every tile.
#pragma once

#include <bit>
#include <cstdint>

namespace qmm::cuda {

// Granlund and Montgomery's method: a product with the rounded-up reciprocal, and a shift.
class Divisor {
 public:
  // `value` is from 1 to 2^31.
  constexpr explicit Divisor(uint32_t value)
      : value_(value),
        shift_(31 + std::bit_width(value - 1)),
        reciprocal_(((uint64_t{1} << shift_) + value - 1) / value) {}

  constexpr uint32_t value() const { return value_; }

  // Exact for dividends below 2^31.
  friend constexpr uint32_t operator/(uint32_t dividend, Divisor divisor) {
    return uint64_t{dividend} * divisor.reciprocal_ >> divisor.shift_;
  }
  friend constexpr uint32_t operator%(uint32_t dividend, Divisor divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t reciprocal_;
};

}  // namespace qmm::cuda
