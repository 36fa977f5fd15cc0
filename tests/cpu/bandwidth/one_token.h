// One token through a routed layer of qmm-bench, with other experts in each call.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/plugin/backend.h"
#include "kernels/tools/bench/operands.h"
#include "kernels/tools/bench/suites.h"

namespace qmm::cpu {

class OneToken {
 public:
  // Calls go through more than `rotation_bytes` of weights before they come back to an expert.
  // `stream` and `operands` outlive the result.
  static absl::StatusOr<OneToken> Create(Stream& stream, bench::Operands& operands,
                                         const bench::Row& row, int64_t rotation_bytes);

  // The codes and scales that a call must read, without the back end's padding.
  int64_t bytes() const { return bytes_; }

  absl::Status Call();

 private:
  explicit OneToken(Stream& stream) : stream_(&stream) {}

  Stream* stream_;
  int64_t bytes_ = 0;
  bench::PackedCopies ups_;  // and the gates
  bench::PackedCopies downs_;
  std::unique_ptr<Layer> layer_;
  bench::Copies rows_;  // the input and the output
  std::vector<int32_t> ids_;
  std::vector<float> routing_weights_;
};

}  // namespace qmm::cpu
