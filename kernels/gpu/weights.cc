#include "kernels/gpu/weights.h"

#include <cstring>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::gpu {
namespace {

// The scales that apply after the sum: one for each column, one for all, or none.
std::vector<float> OuterScales(const Matrix& matrix) {
  if (IsNvFp4(matrix.format)) return {matrix.global_scale};
  if (BlockCols(matrix.format) != kWholeAxis) return {};
  std::vector<float> scales(ScaleRows(matrix.format, matrix.rows));
  std::memcpy(scales.data(), matrix.scales.data, matrix.scale_bytes());
  return scales;
}

absl::Status UploadAndPack(Matrix matrix, const Architecture& architecture, Workspace& workspace,
                           void* packed) {
  QMM_ASSIGN_OR_RETURN(matrix.values, workspace.Upload(matrix.values, matrix.value_bytes()));
  QMM_ASSIGN_OR_RETURN(matrix.scales, workspace.Upload(matrix.scales, matrix.scale_bytes()));
  return architecture.PackWeights(workspace.stream(), matrix, packed);
}

}  // namespace

absl::StatusOr<std::unique_ptr<DeviceWeights>> DeviceWeights::Pack(const WeightsSource& source,
                                                                   const Architecture& architecture,
                                                                   Workspace& workspace,
                                                                   WeightsMemory& memory) {
  const Matrix& matrix = source.matrix;
  const int64_t packed_bytes =
      RoundUp(architecture.PackedWeightsBytes(matrix.format, matrix.rows, matrix.cols),
              kAllocationAlignment);
  QMM_RETURN_IF_ERROR(CheckPadding(packed_bytes, matrix));

  std::vector<float> epilogue = OuterScales(matrix);
  const size_t scale_count = epilogue.size();
  epilogue.resize(RoundUp(scale_count, 4));  // aligns the bias to 16 bytes
  const size_t bias_offset = epilogue.size();
  for (int64_t col = 0; source.bias && col < matrix.rows; ++col) {
    epilogue.push_back(reference::GetElement(*source.bias, 0, col));
  }
  const std::vector<float> fold_scales = architecture.FoldScales(matrix);
  const size_t fold_offset = epilogue.size();
  epilogue.insert(epilogue.end(), fold_scales.begin(), fold_scales.end());

  const int64_t epilogue_bytes = epilogue.size() * sizeof(float);
  auto weights = std::make_unique<DeviceWeights>();
  weights->bytes_ = packed_bytes + epilogue_bytes;
  QMM_ASSIGN_OR_RETURN(weights->block_, source.transient ? memory.TakeTransient(weights->bytes_)
                                                         : memory.TakeResident(weights->bytes_));
  char* packed = weights->block_.get();
  auto* floats = reinterpret_cast<float*>(packed + packed_bytes);
  weights->call_ = {.shape = {.pair = {.weights = matrix.format},
                              .n = matrix.rows,
                              .k = matrix.cols,
                              .has_fold_scales = !fold_scales.empty()},
                    .weights = {.data = packed,
                                .column_scales = scale_count > 0 ? floats : nullptr,
                                .bias = source.bias ? floats + bias_offset : nullptr,
                                .fold_scales = fold_scales.empty() ? nullptr : floats + fold_offset,
                                .column_scale_stride = matrix.format == Format::kFp8Row}};

  absl::Status status = UploadAndPack(matrix, architecture, workspace, packed);
  if (epilogue_bytes > 0) {
    status.Update(runtime::Copy(workspace.stream(), floats, epilogue.data(), epilogue_bytes));
  }
  status.Update(runtime::Synchronize(workspace.stream()));
  if (!status.ok()) return status;
  return weights;
}

}  // namespace qmm::gpu
