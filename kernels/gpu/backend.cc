#include "kernels/gpu/backend.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/memory.h"
#include "kernels/gpu/runtime.h"
#include "kernels/gpu/stream.h"

namespace qmm::gpu {
namespace {

// One each to copy in, to multiply and to copy out, and one left for a small call.
constexpr int kStreams = 4;

class DeviceBackend final : public Backend {
 public:
  DeviceBackend(Device device, const Architecture& architecture)
      : device_(std::move(device)),
        architecture_(architecture),
        info_{.device = device_.name,
              .kind = device_.kind,
              .ordinal = device_.ordinal,
              .streams = kStreams,
              .formats = {kFormats.begin(), kFormats.end()},
              .pairs = {kFormatPairs.begin(), kFormatPairs.end()}} {}

  const BackendInfo& info() const override { return info_; }

  absl::StatusOr<int64_t> FreeBytes() override {
    QMM_RETURN_IF_ERROR(UseDevice());
    return runtime::FreeBytes();
  }

  int64_t ScratchBytes() const override { return ScratchTally::Total(); }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    QMM_RETURN_IF_ERROR(UseDevice());
    return gpu::CreateStream(device_, architecture_, weights_memory_);
  }

  absl::StatusOr<Buffer> Allocate(Memory memory, int64_t bytes) override {
    QMM_RETURN_IF_ERROR(UseDevice());
    return runtime::Allocate(memory, bytes);
  }

  void Free(Buffer buffer) override { runtime::Free(buffer); }

  absl::Status Pin(void* data, int64_t bytes) override {
    QMM_RETURN_IF_ERROR(UseDevice());
    return runtime::Pin(data, bytes);
  }

  void Unpin(void* data) override { runtime::Unpin(data); }

  absl::StatusOr<std::string> ExportDeviceMemory(void* data) override {
    QMM_RETURN_IF_ERROR(UseDevice());
    return runtime::ExportDeviceMemory(data);
  }

 private:
  absl::Status UseDevice() const { return runtime::UseDevice(device_.ordinal); }

  const Device device_;
  const Architecture& architecture_;
  const BackendInfo info_;
  WeightsMemory weights_memory_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(
    const PluginArgs& args, std::span<const Architecture* const> architectures) {
  int ordinal = 0;
  if (const auto given = args.find("device");
      given != args.end() && (!absl::SimpleAtoi(given->second, &ordinal) || ordinal < 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("device is '", given->second, "'; expected an ordinal such as 0"));
  }
  QMM_ASSIGN_OR_RETURN(const int count, runtime::DeviceCount());
  if (ordinal >= count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no device ", ordinal, "; there are ", count, ", numbered from 0"));
  }
  QMM_ASSIGN_OR_RETURN(Device device, runtime::DescribeDevice(ordinal));
  const auto chosen = std::ranges::find_if(
      architectures, [&](const Architecture* candidate) { return candidate->RunsOn(device); });
  if (chosen == architectures.end()) {
    const auto requirement = [](std::string* text, const Architecture* architecture) {
      text->append(architecture->Requirement());
    };
    return absl::UnavailableError(absl::StrCat("device ", ordinal, " (", device.name, ") is ",
                                               device.architecture, "; the kernels need ",
                                               absl::StrJoin(architectures, " or ", requirement)));
  }
  QMM_RETURN_IF_ERROR(runtime::UseDevice(ordinal));
  return std::make_unique<DeviceBackend>(std::move(device), **chosen);
}

}  // namespace qmm::gpu
