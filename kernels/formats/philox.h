// Philox4x32-10, the counter-based generator behind stochastic rounding.
#pragma once

#include <cstdint>

namespace qmm {

struct PhiloxWords {
  uint32_t word[4];
};

// Element i of a request, in row-major order, takes word i % 4 of counter i / 4.
constexpr PhiloxWords Philox(uint64_t seed, uint64_t counter) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  PhiloxWords c = {{low(counter), high(counter), 0, 0}};
  uint32_t key0 = low(seed);
  uint32_t key1 = high(seed);
  for (int round = 0; round < 10; ++round) {
    const uint64_t p = uint64_t{c.word[0]} * 0xD2511F53;
    const uint64_t q = uint64_t{c.word[2]} * 0xCD9E8D57;
    c = {{high(q) ^ c.word[1] ^ key0, low(q), high(p) ^ c.word[3] ^ key1, low(p)}};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return c;
}

}  // namespace qmm
