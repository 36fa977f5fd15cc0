// Gathers matrices into as few launches of the row kernels as their tables allow.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/formats/matrix.h"
#include "kernels/gpu/memory.h"
#include "kernels/gpu/row_kernels.h"
#include "kernels/gpu/workspace.h"

namespace qmm::gpu {

// All buffers in a task are usable in place.
struct RowTask {
  Matrix input;
  void* output = nullptr;
  void* output_scales = nullptr;
  DType output_dtype = DType::kBF16;         // Dequantize and Convert
  const QuantizeOptions* options = nullptr;  // Quantize
  QuantizeStats* stats = nullptr;            // Quantize: for all of its tasks or for none
  Matrix bias;                               // Convert: none if it has no rows
};

class RowLauncher {
 public:
  // `tallies` is zeroed device memory for kMaxSegments of them.
  RowLauncher(Workspace& workspace, Tally* tallies) : workspace_(workspace), tallies_(tallies) {}

  // Each call's tasks share a format, and Dequantize's an output type.
  absl::Status Quantize(Form form, std::span<const RowTask> tasks);
  absl::Status Dequantize(Form form, std::span<const RowTask> tasks);
  absl::Status Convert(Form form, std::span<const RowTask> tasks);

  // Fills in the tasks' stats. The stream must be idle.
  void DeliverStats();

 private:
  struct PendingStats {
    QuantizeStats* to;
    const QuantizeStats* from;
  };

  // For up to kMaxSegments tasks that one kernel serves.
  absl::Status QuantizeAlike(Form form, std::span<const RowTask* const> tasks);

  Workspace& workspace_;
  Tally* tallies_;
  Arena published_{Memory::kPinned};
  std::vector<PendingStats> pending_;
};

}  // namespace qmm::gpu
