#include "kernels/plugin/served.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"

namespace qmm {
namespace {

std::string Describe(Format format) { return std::string(Name(format)); }
std::string Describe(FormatPair pair) { return PairName(pair); }

template <typename T>
absl::Status Refuse(const std::string& wanted, const std::vector<T>& served) {
  std::string list;
  for (const T& entry : served) absl::StrAppend(&list, list.empty() ? "" : ", ", Describe(entry));
  return absl::UnimplementedError(absl::StrCat("this back end does not serve ", wanted,
                                               "; it serves ", list.empty() ? "none" : list));
}

}  // namespace

std::string PairName(FormatPair pair) {
  return absl::StrCat(Describe(pair.activations), " x ", Describe(pair.weights));
}

absl::Status CheckServed(const BackendInfo& info, Format format) {
  if (std::ranges::count(info.formats, format) > 0) return absl::OkStatus();
  return Refuse("the format " + Describe(format), info.formats);
}

absl::Status CheckServed(const BackendInfo& info, FormatPair pair) {
  if (std::ranges::count(info.pairs, pair) > 0) return absl::OkStatus();
  return Refuse("the format pair " + Describe(pair), info.pairs);
}

absl::Status CheckServedWeights(const BackendInfo& info, Format weights) {
  if (std::ranges::count(info.pairs, weights, &FormatPair::weights) > 0) return absl::OkStatus();
  return Refuse("a format pair with " + Describe(weights) + " weights", info.pairs);
}

}  // namespace qmm
