// The cuda back end: the shared GPU code over this table of architectures.
#include "kernels/gpu/backend.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/sm80/architecture.h"
#include "kernels/cuda/sm90/architecture.h"
#include "kernels/plugin/export.h"

namespace qmm::cuda {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const PluginArgs& args) {
  const auto forced = args.find("architecture");
  if (forced == args.end()) return gpu::CreateBackend(args, std::array{&Sm90(), &Sm80()});
  if (forced->second == "sm90") return gpu::CreateBackend(args, std::array{&Sm90()});
  if (forced->second == "sm80") return gpu::CreateBackend(args, std::array{&Sm80()});
  return absl::InvalidArgumentError(
      absl::StrCat("architecture is '", forced->second, "'; expected sm80 or sm90"));
}

}  // namespace
}  // namespace qmm::cuda

QMM_EXPORT_BACKEND("cuda", qmm::cuda::CreateBackend, "device", "architecture")
