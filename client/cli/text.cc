#include "client/cli/text.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace qmm::cli {

std::string Printable(std::string_view text) {
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool c1_control = byte == 0xC2 && i + 1 < text.size() && (text[i + 1] & 0xE0) == 0x80;
    if (c1_control) {
      absl::StrAppendFormat(&printable, "\\u%04x", static_cast<unsigned char>(text[++i]));
    } else if (absl::ascii_iscntrl(byte)) {
      absl::StrAppendFormat(&printable, "\\x%02x", byte);
    } else {
      printable += text[i];
    }
  }
  return printable;
}

std::string Text(Format format) { return std::string(Name(format)); }

std::string Text(const QuantizeOptions& options) {
  return Text(options.format) + (options.static_scale ? " (static)" : "");
}

std::string SizeText(uint64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  const int power = (std::bit_width(bytes) - 1) / 10;
  return absl::StrFormat("%.1f %ciB", std::ldexp(bytes, -10 * power), "KMGTPE"[power - 1]);
}

std::string ExtentsText(const std::vector<int64_t>& shape) { return absl::StrJoin(shape, "x"); }

std::string Count(size_t count, const char* noun) {
  return absl::StrFormat("%d %s%s", count, noun, count == 1 ? "" : "s");
}

void Table::Fit(const Row& row) {
  constexpr size_t kWidest = 100;  // one long name does not pad every line
  widths_.resize(std::max(widths_.size(), row.size()));
  for (size_t i = 0; i < row.size(); ++i) {
    widths_[i] = std::max(widths_[i], std::min(Printable(row[i]).size(), kWidest));
  }
}

void Table::Print(const Row& row) {
  Fit(row);
  std::string line;
  for (size_t i = 0; i < row.size(); ++i) {
    absl::StrAppendFormat(&line, "%-*s  ", static_cast<int>(widths_[i]), Printable(row[i]));
  }
  absl::StripTrailingAsciiWhitespace(&line);
  std::puts(line.c_str());
  std::fflush(stdout);
}

void Table::PrintAll(const std::vector<Row>& rows) {
  Table table;
  for (const Row& row : rows) table.Fit(row);
  for (const Row& row : rows) table.Print(row);
}

std::string Progress(size_t done, size_t total) {
  return absl::StrFormat("[%*d/%d]", static_cast<int>(std::to_string(total).size()), done, total);
}

}  // namespace qmm::cli
