// Kernel launches and tensor maps.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/gpu/runtime.h"

namespace qmm::cuda {

struct Grid {
  uint32_t blocks;
  int threads;
  int cluster = 1;
  // The same at every launch of a Hopper kernel, and at most sm80::kSharedBytes for any other.
  int shared_bytes = 0;
  // The rest is for Hopper's kernels with shared memory.
  bool persistent = false;  // launch no more blocks than the device runs at once
  // Persistent blocks take tiles in turn. If every so many tiles one is light, all should get some.
  uint32_t light_period = 1;
  // If there is a multiprocessor for each block, keep two blocks from sharing one. A kernel that
  // starts early otherwise crowds onto the multiprocessors that its predecessor left idle.
  bool spread = false;
};

// For a kernel with one parameter. The launch of sm_90a code is a programmatic dependent one, so
// such a kernel must call GridDependencyWait.
absl::Status Launch(const void* kernel, gpu::NativeStream stream, const Grid& grid,
                    const void* params);

struct Extent {
  int64_t rows;
  int64_t cols;
};

// Describes an unpadded row-major matrix to TMA, which moves it in boxes. A box's row is 32, 64 or
// 128 bytes, and is swizzled over that width in shared memory. The part of a box that lies outside
// the matrix reads as zero and is not written.
absl::StatusOr<CUtensorMap> MakeTensorMap(const void* data, int element_bytes, Extent matrix,
                                          Extent box);

}  // namespace qmm::cuda
