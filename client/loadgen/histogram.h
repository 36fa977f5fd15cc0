#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace qmm::loadgen {

// Times in microseconds, in buckets half a percent wide, so that a run of any length fits.
class Histogram {
 public:
  void Add(double micros) {
    micros = micros > 0 ? std::min(micros, kLargest) : 0;
    const auto bucket = static_cast<size_t>(std::log2(1 + micros / kUnit) * kPerOctave);
    if (bucket >= counts_.size()) counts_.resize(bucket + 1);
    ++counts_[bucket];
    min_ = count_++ == 0 ? micros : std::min(min_, micros);
    max_ = std::max(max_, micros);
    sum_ += micros;
  }

  int64_t count() const { return count_; }
  double min() const { return min_; }
  double max() const { return max_; }
  double mean() const { return count_ == 0 ? 0 : sum_ / count_; }

  // The least time that `percent` of the samples are within; 0 if there are none.
  double Percentile(double percent) const {
    const auto rank = static_cast<int64_t>(std::ceil(percent / 100 * count_ - 1e-9));
    if (rank >= count_) return max_;
    int64_t seen = 0;
    size_t bucket = 0;
    while ((seen += counts_[bucket]) < std::max<int64_t>(rank, 1)) ++bucket;
    return Middle(bucket);
  }

  // Calls visit(micros, count) for each bucket that has samples, in order.
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (size_t bucket = 0; bucket < counts_.size(); ++bucket) {
      if (counts_[bucket] != 0) visit(Middle(bucket), counts_[bucket]);
    }
  }

 private:
  static constexpr double kUnit = 0.1;
  static constexpr double kLargest = 1e12;
  static constexpr double kPerOctave = 128;

  double Middle(size_t bucket) const {
    return std::clamp((std::exp2((bucket + 0.5) / kPerOctave) - 1) * kUnit, min_, max_);
  }

  std::vector<int64_t> counts_;
  int64_t count_ = 0;
  double min_ = 0;
  double max_ = 0;
  double sum_ = 0;
};

}  // namespace qmm::loadgen
