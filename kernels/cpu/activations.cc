#include "kernels/cpu/activations.h"

#include <algorithm>

#include "kernels/cpu/pieces.h"
#include "kernels/cpu/tiling.h"
#include "kernels/formats/codec.h"

namespace qmm::cpu {
namespace {

bool NeedsQuantizing(const GemmSegment& segment) { return segment.a.format != segment.a_format(); }

Matrix QuantizedShape(const GemmSegment& segment) {
  return {.format = segment.a_format(), .rows = segment.a.rows, .cols = segment.a.cols};
}

}  // namespace

void Activations::Start(std::span<const GemmSegment> segments) {
  segments_.assign(segments.begin(), segments.end());
  next_segment_ = 0;
  next_row_ = 0;

  int64_t bytes = 0;
  for (const GemmSegment& segment : segments) {
    const Matrix shape = QuantizedShape(segment);
    if (NeedsQuantizing(segment)) bytes += shape.value_bytes() + shape.scale_bytes();
  }
  if (bytes == 0) return;
  quantized_.Reserve(bytes);
  stats_.assign(segments.size(), {});
  to_quantize_.clear();

  auto* free = quantized_.as<uint8_t>();
  for (size_t i = 0; i < segments.size(); ++i) {
    if (!NeedsQuantizing(segments[i])) continue;
    Matrix& a = segments_[i].a = QuantizedShape(segments[i]);
    a.values.data = free;
    a.scales.data = free + a.value_bytes();
    free += a.value_bytes() + a.scale_bytes();
    to_quantize_.push_back({segments[i].a, segments[i].quantize, a, &stats_[i]});
  }
  quantizer_.Run(to_quantize_);
  for (size_t i = 0; i < segments.size(); ++i) {
    if (NeedsQuantizing(segments[i])) segments_[i].a.global_scale = stats_[i].global_scale;
  }
}

bool Activations::NextWave(float gain) {
  const int64_t k = segments_.front().a.cols;
  const size_t most_rows = RowsPerWave(k);
  rows_.clear();
  while (next_segment_ < segments_.size() && rows_.size() < most_rows) {
    const GemmSegment& segment = segments_[next_segment_];
    rows_.push_back({&segment, next_row_});
    if (++next_row_ == segment.a.rows) {
      ++next_segment_;
      next_row_ = 0;
    }
  }
  if (rows_.empty()) return false;

  const int64_t rows = rows_.size();
  const int64_t row_chunks = rows * CeilDiv(k, kChunk);
  words_.Reserve(row_chunks * row_words() * sizeof(float));
  block_scales_.Reserve(row_chunks * sizeof(float));
  const int64_t step = CeilDiv(kTaskElements, k);
  pool_.ParallelFor(CeilDiv(rows, step), [&](int64_t task, int /*thread*/) {
    for (int64_t row = task * step; row < std::min((task + 1) * step, rows); ++row) {
      Prepare(row, gain);
    }
  });
  return true;
}

void Activations::Prepare(int64_t row, float gain) {
  const Matrix& a = rows_[row].segment->a;
  const int64_t index = rows_[row].index;
  bool tame = true;
  bool finite = true;

  Piece<float> x;
  for (int64_t col = 0; col < a.cols; col += kPiece) {
    const int length = PieceLength(a, col);
    const int padded = RoundUp(length, kDepthStep);
    if (a.dense()) {
      const uint8_t* from = ValueAddress(a, index, col);
      finite &= kernels_.convert.widen(a.dtype, from, length, x) < kF32InfinityBits;
    } else {
      DecodePiece(kernels_.convert, a, index, col, Scales::kOneByteOnly, x);
      std::fill(x.begin() + length, x.begin() + padded, 0.0f);
    }
    tame &= kernels_.gemm.store_operands(x, padded, gain, rows_.size() * row_words(),
                                         WordsAt(col / kChunk, row));
  }

  for (int64_t col = 0; col < a.cols; col += kChunk) {
    const float scale = a.format == Format::kFp8_1x128 ? FloatScale(a, index, col) : 1.0f;
    *ScalesAt(col / kChunk, row) = scale;
    tame &= IsTame(Abs(scale));
  }

  rows_[row].tame = tame || !finite;  // no care would make that row's output finite
  if (IsNvFp4(a.format)) rows_[row].scale = a.global_scale;
  if (!a.dense() && BlockCols(a.format) == kWholeAxis) rows_[row].scale = FloatScale(a, index, 0);
}

}  // namespace qmm::cpu
