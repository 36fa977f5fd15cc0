#include "kernels/cpu/weights.h"

#include <cstdlib>
#include <cstring>

#include "kernels/cpu/pieces.h"
#include "kernels/formats/codec.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::cpu {
namespace {

// The kernels take an E4M3 scale's sign bit to be clear, and a valid scale can be -0.
constexpr uint8_t kUnsigned = 0x7F;

int ExponentMagnitude(uint8_t mx_scale) { return std::abs(mx_scale - kE8M0One); }

bool IsZeroBlock(const Matrix& matrix, int64_t row, int64_t first_col) {
  const int64_t end = std::min(first_col + BlockCols(matrix.format), matrix.cols);
  for (int64_t col = first_col; col < end; ++col) {
    if (reference::CodeValue(matrix, row, col) != 0.0f) return false;
  }
  return true;
}

}  // namespace

PackedWeights::PackedWeights(const Kernels& kernels, ThreadPool& pool, const WeightsSource& source,
                             WeightMemory& memory)
    : format_(source.matrix.format),
      n_(source.matrix.rows),
      k_(source.matrix.cols),
      layout_{EncodingOf(source.matrix.format), kernels.gemm.shape.strip_cols},
      kernels_(kernels.gemm.encodings[static_cast<int>(layout_.encoding)]),
      strips_(CeilDiv(n_, layout_.cols)),
      chunk_bytes_(layout_.bytes()),
      strip_bytes_((chunks() - 1) * chunk_bytes_ + layout_.bytes(depth(chunks() - 1)) +
                   2 * layout_.cols * sizeof(float)),
      memory_(memory, strips_ * strip_bytes_, source.transient) {
  pool.ParallelFor(strips_, [&](int64_t strip, int /*thread*/) {
    for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
      PackBlockScales(source.matrix, strip, chunk);
      PackCodes(source.matrix, strip, chunk);
    }
    PackColumns(kernels.convert, source, strip);
  });
}

int PackedWeights::ColumnsIn(int64_t strip) const {
  return std::min<int64_t>(layout_.cols, n_ - strip * layout_.cols);
}

void PackedWeights::PackCodes(const Matrix& matrix, int64_t strip, int64_t chunk) {
  const int64_t k = chunk * kChunk;
  const int length = std::min<int64_t>(kChunk, k_ - k);
  const int bytes = CodeRowBytes(matrix.format, length);
  const uint8_t* from = ValueAddress(matrix, strip * layout_.cols, k);

  uint8_t columns[kMaxStripCols][kChunk];
  if (length < kChunk || ColumnsIn(strip) < layout_.cols) std::memset(columns, 0, sizeof columns);
  for (int col = 0; col < ColumnsIn(strip); ++col) {
    std::memcpy(columns[col], from + col * matrix.row_bytes(), bytes);
    if (layout_.fp4() && length % 2 != 0) columns[col][bytes - 1] &= 0xF;
  }
  kernels_.pack(columns, depth(chunk), ChunkAt(strip, chunk) + layout_.scale_bytes());
}

void PackedWeights::PackBlockScales(const Matrix& matrix, int64_t strip, int64_t chunk) {
  const int64_t k = chunk * kChunk;
  const int blocks = CeilDiv(std::min<int64_t>(kChunk, k_ - k), layout_.block());
  const int stride = layout_.block_scale_bytes();
  uint8_t* to = ChunkAt(strip, chunk);
  std::memset(to, layout_.mx() ? kE8M0One : 0, layout_.scale_bytes());

  const int64_t first_row = strip * layout_.cols;
  const int cols = ColumnsIn(strip);
  if (layout_.shared_scales()) {
    for (int col = 0; col < cols; col += kSharedCols) {
      const uint8_t* from = ScaleAddress(matrix, first_row + col, k);
      for (int block = 0; block < blocks; ++block) {
        float scale = layout_.fp4() ? DecodeE4M3(from[block] & kUnsigned) : 1.0f;
        if (format_ == Format::kFp8_128x128) std::memcpy(&scale, from, sizeof scale);
        std::memcpy(to + block * stride + col / kSharedCols * sizeof scale, &scale, sizeof scale);
      }
    }
    return;
  }

  const bool mx = layout_.mx();
  const int64_t row_scales = ScaleCols(format_, k_);
  const uint8_t* from = ScaleAddress(matrix, first_row, k);
  for (int block = 0; block < blocks; ++block, ++from, to += stride) {
    for (int col = 0; col < cols; ++col) to[col] = from[col * row_scales] & (mx ? 0xFF : kUnsigned);
    int known = scale_exponents_;
    const auto exceeds = [&known](uint8_t scale) { return ExponentMagnitude(scale) > known; };
    if (!mx || std::none_of(to, to + cols, exceeds)) continue;
    for (int col = 0; col < cols; ++col) {
      if (!exceeds(to[col])) continue;
      // Quantizers give a block of zeros the smallest scale, which must not rule out AMX.
      if (IsZeroBlock(matrix, first_row + col, k + block * layout_.block())) {
        to[col] = kE8M0One;
      }
      while (exceeds(to[col])) {
        scale_exponents_.compare_exchange_weak(known, ExponentMagnitude(to[col]));
      }
    }
  }
}

void PackedWeights::PackColumns(const ConvertKernels& convert, const WeightsSource& source,
                                int64_t strip) {
  const Matrix& matrix = source.matrix;
  const int64_t first = strip * layout_.cols;
  float* scales = ScalesAt(strip);
  std::fill_n(scales, layout_.cols, IsNvFp4(matrix.format) ? matrix.global_scale : 1.0f);
  if (BlockCols(matrix.format) == kWholeAxis) {
    for (int col = 0; col < ColumnsIn(strip); ++col)
      scales[col] = FloatScale(matrix, first + col, 0);
  }
  Piece<float> bias = {};
  if (source.bias) {
    convert.widen(source.bias->dtype, ValueAddress(*source.bias, 0, first), ColumnsIn(strip), bias);
  }
  std::copy_n(bias.begin(), layout_.cols, scales + layout_.cols);
}

}  // namespace qmm::cpu
