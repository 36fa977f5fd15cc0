// Finds the highest rate at which a server keeps a promise.
#pragma once

#include <functional>
#include <optional>

namespace qmm::loadgen {

// Doubles or halves `guess` until `holds` changes, then bisects to within 5%. `holds` returns
// nothing to end the search early. The result is the highest rate that held, if any did.
inline std::optional<double> SearchRate(double guess,
                                        const std::function<std::optional<bool>(double)>& holds) {
  constexpr int kMaxTrials = 64;  // enough to double the least --rate past any server's
  constexpr int kMaxHalvings = 7;
  std::optional<double> held;
  std::optional<double> failed;
  for (int trial = 0; trial < (held ? kMaxTrials : kMaxHalvings + 1); ++trial) {
    const std::optional<bool> verdict = holds(guess);
    if (!verdict) break;
    (*verdict ? held : failed) = guess;
    if (held && failed && *failed <= 1.05 * *held) break;
    guess = failed ? (held.value_or(0) + *failed) / 2 : 2 * guess;
  }
  return held;
}

}  // namespace qmm::loadgen
