// Thin wrappers of Hopper's barrier, cluster and copy instructions.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/device.cuh"

namespace qmm::cuda {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kMaxSharedBytes = 227 << 10;

QMM_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename Shared>
QMM_DEVICE Shared& DynamicShared() {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

// Through a shuffle, so that the compiler knows it to be uniform.
QMM_DEVICE int WarpIndex() { return __shfl_sync(~0u, static_cast<int>(threadIdx.x / 32), 0); }
QMM_DEVICE int LaneIndex() { return static_cast<int>(threadIdx.x % 32); }

// True in one lane of the warp, always the same.
QMM_DEVICE bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Barrier 0 is __syncthreads.
QMM_DEVICE void NamedBarrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Among the cluster's threads that have not exited.
QMM_DEVICE void ClusterBarrier() {
  asm volatile("barrier.cluster.arrive.release;\n barrier.cluster.wait.acquire;" ::: "memory");
}

// The same without ordering memory, so it does not wait for this thread's stores.
QMM_DEVICE void AwaitCluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
QMM_DEVICE uint32_t InBlock(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

QMM_DEVICE float4 LoadFromBlock(const float* local, int rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(InBlock(SharedAddress(local), rank))
               : "memory");
  return v;
}

template <int kRegisters>
QMM_DEVICE void ReleaseRegistersTo() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
QMM_DEVICE void ClaimRegistersTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An mbarrier. A phase ends when all arrivals and all expected bytes are in.
class Barrier {
 public:
  QMM_DEVICE uint32_t address() const { return SharedAddress(&state_); }

  QMM_DEVICE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  QMM_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  QMM_DEVICE void ArriveInBlock(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(InBlock(address(), rank))
                 : "memory");
  }
  QMM_DEVICE void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Until the phase of this parity has ended. At the start, phase 1 counts as ended.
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

// A ring of stages that one producer fills and the consumers' warps empty.
template <int kStages>
struct Pipeline {
  struct Cursor {
    QMM_DEVICE void Advance() {
      if (++stage == kStages) {
        stage = 0;
        parity ^= 1;
      }
    }

    int stage = 0;
    uint32_t parity = 0;
  };

  // By every thread of the block; a block or cluster barrier must follow.
  QMM_DEVICE void Init(int consumer_warps) {
    if (threadIdx.x >= kStages) return;
    full[threadIdx.x].Init(1);
    empty[threadIdx.x].Init(consumer_warps);
    asm volatile("fence.mbarrier_init.release.cluster;\n fence.proxy.async.shared::cta;" ::
                     : "memory");
  }

  // Returns the barrier that the stage's copies complete on.
  QMM_DEVICE Barrier& BeginFill(Cursor at, int bytes) {
    empty[at.stage].Wait(at.parity ^ 1);
    full[at.stage].ArriveExpecting(bytes);
    return full[at.stage];
  }

  QMM_DEVICE void AwaitFull(Cursor at) { full[at.stage].Wait(at.parity); }

  Barrier full[kStages];
  Barrier empty[kStages];
};

// Copies by TMA. With kMulticast, every block in the mask `blocks` gets the bytes and the signal.
template <bool kMulticast = false>
QMM_DEVICE void CopyBytes(void* to, const void* from, int bytes, Barrier& done,
                          uint16_t blocks = 0) {
  if constexpr (kMulticast) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(to)),
        "l"(from), "r"(bytes), "r"(done.address()), "h"(blocks)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1], %2, [%3];" ::"r"(SharedAddress(to)),
        "l"(from), "r"(bytes), "r"(done.address())
        : "memory");
  }
}

template <bool kMulticast = false>
QMM_DEVICE void CopyBox(void* to, const CUtensorMap& map, int row, int col, Barrier& done,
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

QMM_DEVICE void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Stores by TMA. Each thread that wrote the box calls FenceForTma first.
QMM_DEVICE void FenceForTma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

QMM_DEVICE void StoreBox(const CUtensorMap& map, int row, int col, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(col), "r"(row), "r"(SharedAddress(from))
      : "memory");
}

// Until this thread's stores have read their shared memory.
QMM_DEVICE void AwaitStoreReads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// One float to shared memory, without passing through a register.
QMM_DEVICE void CopyFloat(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(to)), "l"(from)
               : "memory");
}
QMM_DEVICE void AwaitFloats() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8.
QMM_DEVICE void StoreMatrices(void* row, const uint32_t (&fragment)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(SharedAddress(row)),
      "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
      : "memory");
}

}  // namespace qmm::cuda
