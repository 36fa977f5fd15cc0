#include "kernels/checkpoint/npy.h"

#include <re2/re2.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"
#include "kernels/checkpoint/file_kind.h"
#include "kernels/checkpoint/output_file.h"
#include "kernels/checkpoint/safetensors.h"

namespace qmm::checkpoint {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kVersionEnd = kMagic.size() + 2;
constexpr size_t kLargestRank = 64;  // NumPy's own

struct Header {
  char kind = 0;  // f, i, u, b or V
  int element_size = 0;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

absl::Status Truncated(const char* where) {
  return absl::InvalidArgumentError(absl::StrCat("the file is truncated: it ends inside ", where));
}

// The header is a Python dictionary with three keys.
absl::StatusOr<Header> ParseHeader(const std::string& text) {
  static const LazyRE2 kType = {R"(['"]descr['"]\s*:\s*(?:['"]([^'"]*)['"]|\[))"};
  static const LazyRE2 kNumeric = {R"(([<>|=]?)(f[248]|[iu][1248]|b1|V2))"};
  static const LazyRE2 kOrder = {R"(['"]fortran_order['"]\s*:\s*(True|False))"};
  static const LazyRE2 kShape = {R"(['"]shape['"]\s*:\s*\(([^)]*)\))"};
  std::string type, order, extents, byte_order, code;
  if (!RE2::PartialMatch(text, *kType, &type) || !RE2::PartialMatch(text, *kOrder, &order) ||
      !RE2::PartialMatch(text, *kShape, &extents)) {
    return absl::InvalidArgumentError("the header lacks descr, fortran_order or shape");
  }
  if (!RE2::FullMatch(type, *kNumeric, &byte_order, &code)) {
    const std::string found = type.empty()          ? "records"
                              : type.ends_with('O') ? "pickled Python objects"
                                                    : "elements of type " + Quoted(type);
    return absl::InvalidArgumentError(
        absl::StrCat("the array holds ", found, "; save it as float16, float32 or float64"));
  }

  Header header = {code[0], code[1] - '0', byte_order == ">", order == "True"};
  for (absl::string_view extent : absl::StrSplit(extents, ',', absl::SkipWhitespace())) {
    absl::ConsumeSuffix(&extent, "L");  // as Python 2 wrote long integers
    if (header.shape.size() == kLargestRank ||
        !absl::SimpleAtoi(extent, &header.shape.emplace_back()) || header.shape.back() < 0) {
      return absl::InvalidArgumentError(absl::StrCat("bad shape ", Quoted(extents)));
    }
  }
  return header;
}

DType ResultType(const Header& header) {
  if (header.kind == 'V') return DType::kBF16;
  return header.kind == 'f' && header.element_size == 2 ? DType::kF16 : DType::kF32;
}

// An element's bits in the result's type, or nothing if it is too large for that.
std::optional<uint32_t> Convert(const Header& header, const uint8_t* element) {
  const int unused_bits = 64 - 8 * header.element_size;
  uint64_t bits = 0;
  std::memcpy(&bits, element, header.element_size);
  if (header.big_endian) bits = __builtin_bswap64(bits) >> unused_bits;

  float value = 0;
  if (header.kind == 'i') {
    value = static_cast<float>(static_cast<int64_t>(bits << unused_bits) >> unused_bits);
  } else if (header.kind == 'u' || header.kind == 'b') {
    value = static_cast<float>(bits);
  } else if (header.element_size == 8) {
    value = static_cast<float>(std::bit_cast<double>(bits));
    if (std::isinf(value) && std::isfinite(std::bit_cast<double>(bits))) return std::nullopt;
  } else {
    return static_cast<uint32_t>(bits);
  }
  return std::bit_cast<uint32_t>(value);
}

// Walks the file's elements in the row-major order of their indices.
class Cursor {
 public:
  explicit Cursor(const Header& header) : fortran_order_(header.fortran_order) {
    int64_t stride = 1;
    for (const int64_t extent : header.shape) {
      if (extent > 1) axes_.insert(axes_.begin(), {extent, stride});
      stride *= extent;
    }
  }

  int64_t Next() {
    if (!fortran_order_) return position_++;
    const int64_t current = position_;
    for (Axis& axis : axes_) {
      position_ += axis.stride;
      if (++axis.index < axis.extent) break;
      position_ -= axis.stride * axis.extent;
      axis.index = 0;
    }
    return current;
  }

 private:
  struct Axis {
    int64_t extent;
    int64_t stride;
    int64_t index = 0;
  };
  bool fortran_order_;
  std::vector<Axis> axes_;  // the last first
  int64_t position_ = 0;
};

absl::StatusOr<NpyArray> ParseElements(const Header& header, ByteSpan data) {
  const std::optional<int64_t> size = ArrayBytes(header.shape, 8 * header.element_size);
  if (!size) {
    return absl::InvalidArgumentError("shape " + ShapeText(header.shape) + " is too large");
  }
  if (*size > std::ssize(data)) return Truncated("its elements");
  if (*size < std::ssize(data)) {
    return absl::InvalidArgumentError(absl::StrCat(
        std::ssize(data) - *size, " bytes follow the array; the file may hold several"));
  }

  NpyArray array = {.dtype = ResultType(header),
                    .shape = header.shape,
                    .from_integers = header.kind == 'i' || header.kind == 'u'};
  const int64_t count = *size / header.element_size;
  const int width = SizeOf(array.dtype);
  array.values.resize(count * width);
  Cursor cursor(header);
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = Convert(header, &data[cursor.Next() * header.element_size]);
    if (!bits) {
      return absl::InvalidArgumentError(absl::StrCat("element ", i, " is too large for float32"));
    }
    std::memcpy(&array.values[i * width], &*bits, width);
  }
  return array;
}

}  // namespace

absl::StatusOr<NpyArray> ParseNpy(ByteSpan file) {
  if (!AsText(file).starts_with(kMagic)) return WrongKindError(file, "a .npy file");
  if (file.size() < kVersionEnd) return Truncated("its header");
  const int version = file[kMagic.size()];
  if (version < 1 || version > 3) {
    return absl::InvalidArgumentError(
        absl::StrCat(".npy version ", version, " is unknown; 1 to 3 are read"));
  }
  const size_t header_start = kVersionEnd + (version == 1 ? 2 : 4);
  if (file.size() < header_start) return Truncated("its header");
  uint32_t header_size = 0;
  std::memcpy(&header_size, &file[kVersionEnd], header_start - kVersionEnd);
  if (header_size > file.size() - header_start) return Truncated("its header");
  QMM_ASSIGN_OR_RETURN(const Header header,
                       ParseHeader(std::string(AsText(file.subspan(header_start, header_size)))));
  return ParseElements(header, file.subspan(header_start + header_size));
}

absl::StatusOr<NpyArray> ReadNpy(const std::string& path) {
  QMM_ASSIGN_OR_RETURN(const std::vector<uint8_t> file, ReadFile(path));
  absl::StatusOr<NpyArray> array = ParseNpy(file);
  if (!array.ok()) return InContext(path, array.status());
  return array;
}

absl::Status WriteNpy(const std::string& path, DType dtype, std::span<const int64_t> shape,
                      ByteSpan values) {
  if (shape.size() > kLargestRank) {
    return absl::InvalidArgumentError(absl::StrCat(path, ": NumPy has no rank ", shape.size()));
  }
  std::vector<uint8_t> widened;
  if (dtype == DType::kBF16) {
    widened.resize(2 * values.size());
    for (size_t i = 0; i < values.size(); i += 2) std::memcpy(&widened[2 * i + 2], &values[i], 2);
    values = widened;
  }
  std::string text = absl::StrCat("{'descr': '<f", dtype == DType::kF16 ? 2 : 4,
                                  "', 'fortran_order': False, 'shape': (",
                                  absl::StrJoin(shape, ", "), shape.size() == 1 ? ",), }" : "), }");
  // The elements start on a multiple of 64 bytes, after a newline.
  constexpr int64_t kHeaderStart = kVersionEnd + 2;
  text.resize(RoundUp(kHeaderStart + std::ssize(text) + 1, 64) - kHeaderStart, ' ');
  text.back() = '\n';
  const std::string version_and_size = {1, 0, static_cast<char>(text.size()),
                                        static_cast<char>(text.size() >> 8)};
  return OutputFile::Write(path, std::string(kMagic) + version_and_size + text, values);
}

}  // namespace qmm::checkpoint
