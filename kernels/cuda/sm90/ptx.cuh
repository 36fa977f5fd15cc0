// Thin wrappers of Hopper's barrier, cluster and copy instructions, under the names that the PTX
// manual gives them. TMA, the tensor memory accelerator, runs the cp.async.bulk instructions.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/device.cuh"

namespace qmm::cuda {

inline constexpr int kWarpgroupThreads = 128;

QMM_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename Shared>
QMM_DEVICE Shared& DynamicShared() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

// The shuffle tells the compiler that the index is the same in the whole warp.
QMM_DEVICE int WarpIndex() { return __shfl_sync(~0u, static_cast<int>(threadIdx.x / 32), 0); }
QMM_DEVICE int LaneIndex() { return static_cast<int>(threadIdx.x % 32); }

// True in one lane of the warp, always the same.
QMM_DEVICE bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Byte i of the result is the one of `low` and `high` that nibble i of `selector` numbers. A
// nibble's top bit asks for that byte's sign instead, in all eight bits.
QMM_DEVICE uint32_t Prmt(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Barrier 0 is __syncthreads.
QMM_DEVICE void NamedBarrierSync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A barrier among the cluster's threads that have not exited.
QMM_DEVICE void ClusterSync() {
  asm volatile("barrier.cluster.arrive.release;\n barrier.cluster.wait.acquire;" ::: "memory");
}

// The same barrier without ordering memory, so it does not wait for this thread's stores.
QMM_DEVICE void ClusterSyncRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

// The address of the same place in the shared memory of the cluster's block `rank`.
QMM_DEVICE uint32_t MapToRank(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

QMM_DEVICE float4 LoadSharedCluster(const float* local, int rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(MapToRank(SharedAddress(local), rank))
               : "memory");
  return v;
}

// These move registers between whole warpgroups.
template <int kRegisters>
QMM_DEVICE void SetMaxNRegDec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
QMM_DEVICE void SetMaxNRegInc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Orders this thread's ordinary accesses to shared memory before later ones by TMA or wgmma.
QMM_DEVICE void FenceProxyAsync() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
QMM_DEVICE void FenceMbarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
class Mbarrier {
 public:
  QMM_DEVICE uint32_t address() const { return SharedAddress(&state_); }

  QMM_DEVICE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  QMM_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  QMM_DEVICE void ArriveAtRank(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(MapToRank(address(), rank))
                 : "memory");
  }
  QMM_DEVICE void ArriveExpectTx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives later, when this thread's earlier cp.async copies have landed.
  QMM_DEVICE void ArriveAfterCpAsync() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  // Whether the phase of this parity has ended.
  QMM_DEVICE bool TestWait(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }
  // Waits until the phase of this parity has ended. At the start, phase 1 counts as ended.
  QMM_DEVICE void Wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// TMA loads count their bytes on `done`.
QMM_DEVICE void TmaLoad1D(void* to, const void* from, int bytes, Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1], %2, [%3];" ::"r"(SharedAddress(to)),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

// With kMulticast, every block of the cluster that is in the mask `blocks` gets the bytes and the
// count.
template <bool kMulticast = false>
QMM_DEVICE void TmaLoad2D(void* to, const CUtensorMap& map, int row, int col, Mbarrier& done,
                          uint16_t blocks = 0) {
  if constexpr (kMulticast) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(SharedAddress(to)),
        "l"(&map), "r"(col), "r"(row), "r"(done.address()), "h"(blocks)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3}], [%4];" ::"r"(SharedAddress(to)),
        "l"(&map), "r"(col), "r"(row), "r"(done.address())
        : "memory");
  }
}

QMM_DEVICE void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Each thread that wrote part of `from` must have called FenceProxyAsync.
QMM_DEVICE void TmaStore2D(const CUtensorMap& map, int row, int col, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(col), "r"(row), "r"(SharedAddress(from))
      : "memory");
}

// Waits until this thread's TMA stores have read their shared memory.
QMM_DEVICE void TmaStoreWaitRead() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Starts one thread's copy to shared memory, which passes through no register.
QMM_DEVICE void CpAsync4(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(to)), "l"(from)
               : "memory");
}
QMM_DEVICE void CpAsync16(uint32_t shared_address, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address), "l"(from)
               : "memory");
}
QMM_DEVICE void CpAsyncWaitAll() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Stores four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix
// l / 8.
QMM_DEVICE void Stmatrix(void* row, const uint32_t (&fragment)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(SharedAddress(row)),
      "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
      : "memory");
}

// The same, but each matrix is transposed on the way.
QMM_DEVICE void StmatrixTransposed(void* row, const uint32_t (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   SharedAddress(row)),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

}  // namespace qmm::cuda
