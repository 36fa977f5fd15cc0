// The parameters and launchers of the kernels that CUDA and HIP share. Every buffer is aligned to
// 16 bytes, in device or pinned memory.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/formats/matrix.h"
#include "kernels/gpu/gemm.h"
#include "kernels/gpu/runtime.h"
#include "kernels/gpu/tiling.h"

namespace qmm::gpu {

// What a kernel writes. The staged forms are the padded ones of `Activations`, and in them a
// tensor or global scale is repeated for every row.
enum class Form : uint8_t { kCodes, kValues, kStagedCodes, kStagedValues };

constexpr bool IsStaged(Form form) {
  return form == Form::kStagedCodes || form == Form::kStagedValues;
}
constexpr bool HoldsCodes(Form form) { return form == Form::kCodes || form == Form::kStagedCodes; }
constexpr int OutputCols(Form form, int cols) {
  return IsStaged(form) ? (cols + kStepK - 1) / kStepK * kStepK : cols;
}

// Whether a staged row has a float32 scale that applies after the sum.
constexpr bool HasRowScale(Format format) {
  return format == Format::kFp8Row || HasTensorScale(format);
}

// The sizes of one staged row, and the operand that such rows make.
struct StagedLayout {
  constexpr StagedLayout(Format format, bool widened, int64_t k)
      : format(format), form(widened ? Form::kStagedValues : Form::kStagedCodes) {
    const int64_t cols = RoundUp(k, kStepK);
    row_bytes = widened ? cols * SizeOf(DType::kBF16) : CodeRowBytes(format, cols);
    if (!widened || HasFloatScales(format)) scale_bytes = ScaleBytes(format, 1, cols);
    if (HasRowScale(format)) scale_bytes = sizeof(float);
  }

  Activations Operand(const void* values, const void* scales) const {
    if (HasRowScale(format)) {
      return {.values = values, .row_scales = static_cast<const float*>(scales)};
    }
    return {.values = values, .block_scales = scale_bytes > 0 ? scales : nullptr};
  }

  Format format;
  Form form;
  int64_t row_bytes = 0;
  int64_t scale_bytes = 0;
};

// Quantize. A thread has up to four runs in flight.
inline constexpr int kLogQuantizeRuns = kLogTileThreads + 2;
// FP8_ROW rows longer than this span tiles, so an amax pass goes first.
inline constexpr int kLongestTiledRow = kRunLength << kLogQuantizeRuns;

// A segment's running statistics. Zero between launches.
struct Tally {
  uint64_t non_finite_count;
  uint32_t amax_bits;
};

struct QuantizeJob {
  const void* input;
  void* output;
  void* scales;  // unused for Form::kValues and for staged MX values
  uint64_t seed;
  Tiling tiling;
  // The static scale if there is one, else the amax limit; and for MX, which has neither, the rule.
  union {
    float scale_option;
    MxScaleRule rule;
  };
  bool is_f16;  // else BF16, or F32 if the launch says so
  bool has_static_scale;
  bool stochastic;
  uint8_t log_runs = kLogQuantizeRuns;  // of a tile; down to kLogTileThreads for a small input
};

struct QuantizeParams {
  Format format;
  Form form;
  bool f32_input;
  Tally* tallies;  // one for each segment
  // Non-null if the segments' rows are longer than kLongestTiledRow. Zeroed, one for each tile; a
  // row's amax is kept at its first tile.
  uint32_t* long_row_amax;
  QuantizeStats* stats;  // one for each segment, or null if nobody asks
  SegmentTable<QuantizeJob> table;
};
static_assert(sizeof(QuantizeParams) <= 3840);

// In this order: the amax pass if a scale depends on more than one tile, the quantizer, and after
// either an amax pass or a launch with stats, the kernel that publishes and clears the tallies.
absl::Status LaunchAmax(NativeStream stream, const QuantizeParams& params);
absl::Status LaunchQuantize(NativeStream stream, const QuantizeParams& params);
absl::Status LaunchPublish(NativeStream stream, const QuantizeParams& params);

// Dequantize to Form::kValues, or stage what is quantized already.
struct DequantizeJob {
  const void* codes;
  const void* scales;
  void* output;
  void* staged_scales;
  Tiling tiling;
  float global_scale;
};

struct DequantizeParams {
  Format format;
  Form form;
  DType output_dtype = DType::kF32;
  SegmentTable<DequantizeJob> table;
};

absl::Status LaunchDequantize(NativeStream stream, const DequantizeParams& params);

// Converts between dense types, in Form::kValues or kStagedValues.
struct ConvertJob {
  const void* input;
  void* output;
  Tiling tiling;
  DType input_dtype = DType::kF32;
  DType output_dtype = DType::kF32;
};

struct ConvertParams {
  Form form;
  SegmentTable<ConvertJob> table;
};

absl::Status LaunchConvert(NativeStream stream, const ConvertParams& params);

// Writes a segment's entries of GemmCall::row_outputs. A thread has one row.
struct RowOutputsJob {
  RowOutput first_row;
  RowOutput* entries;
  Tiling tiling;
};

struct RowOutputsParams {
  SegmentTable<RowOutputsJob> table;
};

absl::Status LaunchRowOutputs(NativeStream stream, const RowOutputsParams& params);

absl::Status LaunchReorderScales(NativeStream stream, const ScaleReordering& params);

}  // namespace qmm::gpu
