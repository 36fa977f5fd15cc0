// Counts the working memory that a back end keeps from call to call.
#pragma once

#include <cstdint>

namespace qmm {

// One owner's part of the total, until it is destroyed.
class ScratchTally {
 public:
  ScratchTally() = default;
  ScratchTally(const ScratchTally&) = delete;
  ScratchTally& operator=(const ScratchTally&) = delete;
  ~ScratchTally() { Set(0); }

  void Set(int64_t bytes);

  // Of the plugin or program that this is linked into. Thread-safe.
  static int64_t Total();

 private:
  int64_t bytes_ = 0;
};

}  // namespace qmm
