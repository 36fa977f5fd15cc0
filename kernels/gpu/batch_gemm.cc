#include "kernels/gpu/batch_gemm.h"

#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/gpu/weights.h"

namespace qmm::gpu {
namespace {

// Whether `a` is laid out as staging would leave it.
bool IsReady(const GemmSegment& segment, bool widened) {
  const Matrix& a = segment.a;
  const auto on_device = [](Buffer buffer, int64_t bytes) {
    return bytes == 0 || (buffer.memory == Memory::kDevice && UsableInPlace(buffer, bytes));
  };
  const bool right_type =
      a.dense() ? segment.a_format() == Format::kDense && a.dtype == DType::kBF16 : !widened;
  return right_type && a.cols % kStepK == 0 && on_device(a.values, a.value_bytes()) &&
         on_device(a.scales, a.scale_bytes());
}

}  // namespace

absl::Status BatchGemm::Run(const GemmBatch& batch) {
  GemmCall blank = static_cast<const DeviceWeights*>(batch.weights)->call();
  blank.shape.pair.activations = batch.segments.front().a_format();
  Staged staged = {
      architecture_.WidensActivations(blank.shape), architecture_.DecodeRows(blank.shape.pair), {}};
  const StagedLayout layout(blank.shape.pair.activations, staged.widened, blank.shape.k);
  for (const GemmSegment& segment : batch.segments) {
    QMM_RETURN_IF_ERROR(CheckPadding(segment.a.rows * layout.row_bytes, segment.a));
  }
  const std::optional<Staged> previous = std::exchange(staged_, std::nullopt);
  const bool reuse = batch.same_activations && previous && previous->widened == staged.widened &&
                     previous->decode_rows == staged.decode_rows;
  if (reuse) {
    staged = *previous;
  } else {
    staging_.Rewind();
  }

  for (const bool decode : {true, false}) {
    group_.clear();
    GemmCall call = blank;
    for (const GemmSegment& segment : batch.segments) {
      if ((segment.a.rows <= staged.decode_rows) != decode) continue;
      group_.push_back(&segment);
      call.shape.m += segment.a.rows;
    }
    if (group_.empty()) continue;
    QMM_RETURN_IF_ERROR(PlaceOutputs(group_, call));
    if (!reuse) {
      QMM_ASSIGN_OR_RETURN(staged.activations[decode], Stage(call.shape, group_));
    }
    call.a = staged.activations[decode];
    call.decode = decode;
    QMM_RETURN_IF_ERROR(
        architecture_.Gemm(workspace_.stream(), device_, workspace_.scratch(), call));
  }
  staged_ = staged;
  return absl::OkStatus();
}

void BatchGemm::Tidy() {
  if (staging_.Tidy()) staged_.reset();
}

absl::StatusOr<Activations> BatchGemm::Stage(const GemmShape& shape, Segments segments) {
  const Format format = shape.pair.activations;
  const bool widened = architecture_.WidensActivations(shape);
  const StagedLayout layout(format, widened, shape.k);
  if (segments.size() == 1 && IsReady(*segments.front(), widened)) {
    const Matrix& a = segments.front()->a;
    Activations in_place = layout.Operand(a.values.data, a.scales.data);
    in_place.row_scale_stride = format != Format::kFp8Tensor;
    return in_place;
  }

  QMM_ASSIGN_OR_RETURN(char* const values, staging_.Take(shape.m * layout.row_bytes));
  QMM_ASSIGN_OR_RETURN(char* const scales, staging_.Take(shape.m * layout.scale_bytes));

  dense_tasks_.clear();
  quantized_tasks_.clear();
  int64_t row = 0;
  for (const GemmSegment* segment : segments) {
    QMM_ASSIGN_OR_RETURN(const Matrix a, workspace_.Input(segment->a));
    (a.dense() ? dense_tasks_ : quantized_tasks_)
        .push_back({.input = a,
                    .output = values + row * layout.row_bytes,
                    .output_scales = scales + row * layout.scale_bytes,
                    .options = &segment->quantize});
    row += a.rows;
  }
  const Form form = layout.form;
  QMM_RETURN_IF_ERROR(format == Format::kDense ? rows_.Convert(form, dense_tasks_)
                                               : rows_.Quantize(form, dense_tasks_));
  QMM_RETURN_IF_ERROR(rows_.Dequantize(form, quantized_tasks_));
  return layout.Operand(values, scales);
}

// Widens the segments' biases to float32, and points `call` at them and at the outputs.
absl::Status BatchGemm::PlaceOutputs(Segments segments, GemmCall& call) {
  dense_tasks_.clear();
  outputs_.clear();
  for (const GemmSegment* segment : segments) {
    OutputTask& task = outputs_.emplace_back();
    QMM_ASSIGN_OR_RETURN(task.output, workspace_.Output(segment->output));
    if (!segment->bias) continue;
    QMM_ASSIGN_OR_RETURN(const Matrix given, workspace_.Input(*segment->bias));
    QMM_ASSIGN_OR_RETURN(task.bias, workspace_.scratch().Take<float>(call.shape.n));
    dense_tasks_.push_back({.input = given, .output = task.bias, .output_dtype = DType::kF32});
  }
  QMM_RETURN_IF_ERROR(rows_.Convert(Form::kValues, dense_tasks_));
  return rows_.PlaceOutputs(outputs_, workspace_.scratch(), call);
}

}  // namespace qmm::gpu
