#include "kernels/cpu/patch_quantizer.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/pieces.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/scale.h"

namespace qmm::cpu {
namespace {

constexpr int kMostBlocks = kPiece / 16;

}  // namespace

Patches::Patches(const QuantizeSegment& segment)
    : rows(std::max(BlockRows(segment.options.format), 1)),
      cols(segment.options.format == Format::kFp8Row ? segment.input.cols : kPiece),
      across(CeilDiv(segment.input.cols, cols)),
      count(CeilDiv(segment.input.rows, rows) * across) {}

float FiniteAmax(const ConvertKernels& kernels, const Matrix& dense, int64_t row, int64_t col,
                 int64_t count) {
  float amax = 0.0f;
  for (int64_t done = 0; done < count; done += kPiece) {
    const int length = std::min<int64_t>(kPiece, count - done);
    const uint8_t* from = ValueAddress(dense, row, col + done);
    const float largest = FromBits(kernels.measure(dense.dtype, from, length));
    if (IsFinite(largest)) {
      amax = Max(amax, largest);
      continue;
    }
    Piece<float> x;
    kernels.widen(dense.dtype, from, length, x);
    for (int i = 0; i < length; ++i) amax = IsFinite(x[i]) ? Max(amax, Abs(x[i])) : amax;
  }
  return amax;
}

PatchQuantizer::PatchQuantizer(const ConvertKernels& kernels, const QuantizeSegment& segment)
    : kernels_(kernels),
      input_(segment.input),
      output_(segment.output),
      options_(segment.options),
      format_(options_.format),
      patches_(segment) {}

void PatchQuantizer::Quantize(int64_t patch) {
  const int64_t row = patch / patches_.across * patches_.rows;
  const int64_t col = patch % patches_.across * patches_.cols;
  if (BlockCols(format_) == kWholeAxis) return QuantizeUnderOneScale(row, col);
  QuantizeBlocks(row, col);
}

void PatchQuantizer::QuantizeUnderOneScale(int64_t row, int64_t col) {
  multipliers_[0] = format_ == Format::kFp8Tensor
                        ? *options_.static_scale
                        : Fp8Scale(FiniteAmax(kernels_, input_, row, 0, input_.cols),
                                   options_.amax_limit.value_or(kNoAmaxLimit));
  // A tensor's rows are joined, so only one patch starts at column 0.
  if (!output_.dense() && col == 0) {
    std::memcpy(ScaleAddress(output_, row, 0), multipliers_.data(), sizeof(float));
  }
  for (int64_t at = col; at < std::min(col + patches_.cols, input_.cols); at += kPiece) {
    const int non_finite = Load(row, at);
    non_finite_count_ += non_finite;
    Store(row, at, non_finite > 0);
  }
}

void PatchQuantizer::QuantizeBlocks(int64_t row, int64_t col) {
  const int64_t end = std::min(row + patches_.rows, input_.rows);
  const int length = PieceLength(input_, col);
  const int blocks = ScalesInPiece(format_, length);

  bool any_non_finite = false;
  std::fill_n(maxima_.begin(), kMostBlocks, 0.0f);
  for (int64_t r = row; r < end; ++r) {
    non_finite_count_ += Load(r, col);
    kernels_.raise_maxima(x_, length, BlockCols(format_), maxima_);
    for (int i = 0; i < non_finite_in_piece_; ++i) {
      any_non_finite = true;
      if (HasFloatScales(format_)) break;
      maxima_[non_finite_positions_[i] / BlockCols(format_)] = FromBits(kF32InfinityBits);
    }
  }

  ComputeScales(blocks, any_non_finite);
  if (!output_.dense()) {
    const void* scales =
        HasFloatScales(format_) ? static_cast<void*>(multipliers_.data()) : scale_codes_.data();
    std::memcpy(ScaleAddress(output_, row, col), scales, blocks * SizeOfScale(format_));
  }

  for (int64_t r = row; r < end; ++r) {
    if (end - row > 1) Load(r, col);
    Store(r, col, any_non_finite);
  }
}

int PatchQuantizer::Load(int64_t row, int64_t col) {
  const int length = PieceLength(input_, col);
  const float largest =
      FromBits(kernels_.widen(input_.dtype, ValueAddress(input_, row, col), length, x_));
  non_finite_in_piece_ = 0;
  if (IsFinite(largest)) {
    amax_ = Max(amax_, largest);
    return 0;
  }
  for (int i = 0; i < length; ++i) {
    if (!IsFinite(x_[i])) {
      non_finite_positions_[non_finite_in_piece_++] = i;
      x_[i] = 0.0f;
    }
    amax_ = Max(amax_, Abs(x_[i]));
  }
  return non_finite_in_piece_;
}

void PatchQuantizer::ComputeScales(int blocks, bool any_non_finite) {
  if (HasFloatScales(format_)) {
    const float limit = options_.amax_limit.value_or(kNoAmaxLimit);
    for (int b = 0; b < blocks; ++b) multipliers_[b] = Fp8Scale(maxima_[b], limit);
    return;
  }
  const float global_scale = options_.static_scale.value_or(1.0f);
  kernels_.encode_scales(options_, global_scale, maxima_, blocks, scale_codes_);
  for (int b = 0; any_non_finite && b < blocks; ++b) {
    if (!IsFinite(maxima_[b])) scale_codes_[b] = NanScale(format_);
  }
  kernels_.decode_scales(format_, global_scale, scale_codes_, blocks, multipliers_);
}

void PatchQuantizer::Store(int64_t row, int64_t col, bool any_non_finite) {
  const int length = PieceLength(input_, col);
  const Multipliers multipliers = MultipliersOf(format_, multipliers_);
  uint8_t* to = ValueAddress(output_, row, col);
  const int64_t bytes =
      output_.dense() ? length * SizeOf(output_.dtype) : CodeRowBytes(format_, length);
  for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(to + i, /*rw=*/1);

  uint32_t words[kPiece + 4];
  const uint32_t* random = nullptr;
  if (options_.stochastic_seed) {
    const int64_t first = row * input_.cols + col;
    kernels_.draw(*options_.stochastic_seed, first / 4, CeilDiv(first % 4 + length, 4), words);
    random = words + first % 4;
  }
  const uint8_t* next_patch = ValueAddress(input_, row, col + patches_.cols);
  kernels_.encode(format_, x_, length, multipliers, random, next_patch, codes_);
  if (any_non_finite) MarkNonFinite(length);

  if (output_.dense()) {
    kernels_.decode(format_, codes_, length, multipliers, x_);
    kernels_.narrow(x_.data(), length, output_.dtype, /*saturate=*/true, to);
  } else {
    std::memcpy(to, codes_.data(), bytes);
  }
}

void PatchQuantizer::MarkNonFinite(int length) {
  if (HasFloatScales(format_)) {
    for (int i = 0; i < non_finite_in_piece_; ++i) codes_[non_finite_positions_[i]] = kE4M3Nan;
    return;
  }
  const int block_bytes = CodeRowBytes(format_, BlockCols(format_));
  for (int b = 0; b < ScalesInPiece(format_, length); ++b) {
    if (!IsFinite(maxima_[b])) std::memset(&codes_[b * block_bytes], 0, block_bytes);
  }
}

}  // namespace qmm::cpu
