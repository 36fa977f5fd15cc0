// Faults that the wire cannot carry, so that the server could not name them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "qmm/tensor.h"

namespace qmm::client {

inline absl::Status CheckShape(const Shape& shape) {
  if (std::ranges::none_of(shape, [](int64_t extent) { return extent < 0; })) return {};
  return absl::InvalidArgumentError(
      absl::StrCat("shape: [", absl::StrJoin(shape, ", "), "] has a negative extent"));
}

inline bool IsUtf8(const std::string& text) {
  constexpr uint32_t kLeastByLength[] = {0, 0, 0x80, 0x800, 0x10000};
  for (size_t at = 0; at < text.size();) {
    const auto first = static_cast<uint8_t>(text[at++]);
    const int length = std::countl_one(first);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    uint32_t point = first & (0x7F >> length);
    for (int i = 1; i < length; ++i, ++at) {
      if ((text[at] & 0xC0) != 0x80) return false;  // which the string's final null fails too
      point = point << 6 | (text[at] & 0x3F);
    }
    const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
    if (point < kLeastByLength[length] || point > 0x10FFFF || surrogate) return false;
  }
  return true;
}

inline absl::Status CheckText(const char* field, const std::string& text) {
  if (IsUtf8(text)) return {};
  return absl::InvalidArgumentError(absl::StrCat(field, ": expected UTF-8 text, got \"",
                                                 absl::CHexEscape(text.substr(0, 100)), "\""));
}

}  // namespace qmm::client
