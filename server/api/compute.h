// Plans the compute calls. Each function validates a request, gives plan.call its work and fills in
// the response's skeleton, all without allocating or reading a tensor.
#pragma once

#include "absl/status/status.h"
#include "kernels/plugin/loader.h"
#include "qmm/v1/qmm.pb.h"
#include "server/api/tensors.h"

namespace qmm::server {

absl::Status PlanQuantize(Plan& plan, const v1::QuantizeRequest& request,
                          v1::QuantizeResponse& response);
// Adds what is known only once the call has run.
void CompleteQuantize(const Call& call, v1::QuantizeResponse& response);

absl::Status PlanDequantize(Plan& plan, const v1::DequantizeRequest& request,
                            v1::DequantizeResponse& response);

absl::Status PlanScaledGemm(Plan& plan, const v1::ScaledGemmRequest& request,
                            v1::ScaledGemmResponse& response);
absl::Status PlanMultiGemm(Plan& plan, const v1::MultiGemmRequest& request,
                           v1::MultiGemmResponse& response);

absl::Status PlanRunOp(Plan& plan, const PluginRegistry& plugins, const v1::RunOpRequest& request,
                       v1::RunOpResponse& response);

}  // namespace qmm::server
