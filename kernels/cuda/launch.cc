#include "kernels/cuda/launch.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/sm80/tiles.h"
#include "kernels/cuda/status.h"

namespace qmm::cuda {
namespace {

// Two blocks with this much shared memory do not fit on one of Hopper's multiprocessors.
constexpr int kOverHalfSharedBytes = 114 << 10;

// What launching a kernel on a device depends on.
struct Prepared {
  bool hopper = false;    // whether the code that the driver chose is sm_90a's and not compute_80's
  uint32_t resident = 0;  // how many blocks run at once; only for Hopper's with shared memory
};

// Loads a kernel, and grants it its shared memory.
absl::StatusOr<Prepared> Prepare(const void* kernel, const cudaLaunchConfig_t& config,
                                 int cluster) {
  thread_local std::map<std::pair<int, const void*>, Prepared> known;
  int device = 0;
  QMM_RETURN_IF_ERROR(ToStatus(cudaGetDevice(&device), "find the device"));
  if (const auto found = known.find({device, kernel}); found != known.end()) return found->second;

  cudaFuncAttributes attributes;
  QMM_RETURN_IF_ERROR(ToStatus(cudaFuncGetAttributes(&attributes, kernel), "load a kernel"));
  Prepared prepared = {.hopper = attributes.ptxVersion >= 90};
  if (config.dynamicSmemBytes > 0) {
    const int bytes = prepared.hopper ? std::max<int>(config.dynamicSmemBytes, kOverHalfSharedBytes)
                                      : sm80::kSharedBytes;
    QMM_RETURN_IF_ERROR(
        ToStatus(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
                 "reserve shared memory"));
  }
  if (config.dynamicSmemBytes > 0 && prepared.hopper) {
    int clusters = 0;
    QMM_RETURN_IF_ERROR(
        ToStatus(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "query occupancy"));
    prepared.resident = std::max(clusters, 1) * cluster;
  }
  return known[{device, kernel}] = prepared;
}

// With a stride that shares a factor with the period, light tiles would always fall to the same
// blocks. Where one cluster fewer helps with that, it is worth it unless it adds a wave.
uint32_t PersistentBlocks(const Grid& grid, uint32_t resident) {
  if (grid.blocks <= resident) return grid.blocks;
  const uint32_t fewer = resident - grid.cluster;
  const auto factor = [&](uint32_t blocks) {
    return std::gcd(blocks / grid.cluster, grid.light_period);
  };
  return factor(fewer) < factor(resident) &&
                 CeilDiv(grid.blocks, fewer) == CeilDiv(grid.blocks, resident)
             ? fewer
             : resident;
}

// Found at run time, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 FindTensorMapEncoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMapSwizzle SwizzleOver(int64_t bytes) {
  if (bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

}  // namespace

absl::Status Launch(const void* kernel, gpu::NativeStream stream, const Grid& grid,
                    const void* params) {
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config = {.gridDim = dim3(grid.blocks),
                               .blockDim = dim3(grid.threads),
                               .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                               .stream = static_cast<cudaStream_t>(stream),
                               .attrs = attributes,
                               .numAttrs = 2};
  QMM_ASSIGN_OR_RETURN(const Prepared prepared, Prepare(kernel, config, grid.cluster));
  if (grid.persistent) config.gridDim.x = PersistentBlocks(grid, prepared.resident);
  if (grid.spread && 2 * grid.blocks <= prepared.resident) {
    config.dynamicSmemBytes = kOverHalfSharedBytes;
  }
  if (grid.cluster == 1) config.numAttrs = prepared.hopper ? 1 : 0;
  void* arguments[] = {const_cast<void*>(params)};
  return ToStatus(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

absl::StatusOr<CUtensorMap> MakeTensorMap(const void* data, int element_bytes, Extent matrix,
                                          Extent box) {
  static const auto encode = FindTensorMapEncoder();
  if (encode == nullptr) return absl::InternalError("the driver has no cuTensorMapEncodeTiled");
  const cuuint64_t dimensions[] = {static_cast<cuuint64_t>(matrix.cols),
                                   static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t pitch = matrix.cols * element_bytes;
  const cuuint32_t box_dimensions[] = {static_cast<cuuint32_t>(box.cols),
                                       static_cast<cuuint32_t>(box.rows)};
  const cuuint32_t element_strides[] = {1, 1};
  CUtensorMap map;
  const CUresult result = encode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
      const_cast<void*>(data), dimensions, &pitch, box_dimensions, element_strides,
      CU_TENSOR_MAP_INTERLEAVE_NONE, SwizzleOver(box.cols * element_bytes),
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    return absl::InternalError(absl::StrCat("cannot make a tensor map of ", matrix.rows, "x",
                                            matrix.cols, ": error ", static_cast<int>(result)));
  }
  return map;
}

}  // namespace qmm::cuda
