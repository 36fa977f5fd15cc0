// Formatting for the terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "qmm/format.h"

namespace qmm::cli {

// Escapes control characters, so that a name from a file or a server cannot drive the terminal.
std::string Printable(std::string_view text);

std::string Text(Format format);
std::string Text(const QuantizeOptions& options);            // such as "nvfp4 (static)"
std::string SizeText(uint64_t bytes);                        // such as "1.5 MiB"
std::string ExtentsText(const std::vector<int64_t>& shape);  // such as "576x1536"
std::string Count(size_t count, const char* noun);           // such as "2 layers"

// Prints rows one at a time, as the work that they report finishes.
class Table {
 public:
  using Row = std::vector<std::string>;

  // Widens the columns to hold a row, without printing it.
  void Fit(const Row& row);
  void Print(const Row& row);

  static void PrintAll(const std::vector<Row>& rows);

 private:
  std::vector<size_t> widths_;
};

// Such as "[  7/210]".
std::string Progress(size_t done, size_t total);

}  // namespace qmm::cli
