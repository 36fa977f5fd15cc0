// The few runtime calls that the shared GPU code needs. Each GPU back end defines them once, over
// CUDA or HIP. Out of memory is RESOURCE_EXHAUSTED, and an error that the device cannot recover
// from is DATA_LOSS.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/formats/matrix.h"
#include "kernels/plugin/backend.h"

namespace qmm::gpu {

using NativeStream = void*;

struct Device {
  std::string name;
  DeviceKind kind = DeviceKind::kOther;
  int ordinal = 0;
  int compute_units = 0;
};

namespace runtime {

// UNAVAILABLE, saying why, unless the device is there and can run this back end's kernels.
absl::StatusOr<Device> OpenDevice(int ordinal);
// Makes it the device that the calling thread's later calls go to.
absl::Status UseDevice(int ordinal);
absl::StatusOr<int64_t> FreeBytes();

absl::StatusOr<Buffer> Allocate(Memory memory, int64_t bytes);
void Free(Buffer buffer);
absl::Status Pin(void* data, int64_t bytes);
void Unpin(void* data);
// Whether kernels see all pinned memory at the host's addresses. What Allocate pins, they always
// do.
bool KernelsReachPinned();
absl::StatusOr<std::string> ExportDeviceMemory(void* data);

absl::StatusOr<NativeStream> CreateStream();
void DestroyStream(NativeStream stream);
absl::Status Copy(NativeStream stream, void* to, const void* from, int64_t bytes);
absl::Status Zero(NativeStream stream, void* device_data, int64_t bytes);
absl::Status Synchronize(NativeStream stream);

}  // namespace runtime
}  // namespace qmm::gpu
