// The instructions that the GEMM needs, named as PTX names them. All are in compute capability 8.0.
#pragma once

#include <cstdint>

#include "kernels/cuda/device.cuh"

namespace qmm::cuda::sm80 {

QMM_DEVICE void* DynamicSharedMemory() {
  extern __shared__ __align__(128) uint8_t dynamic_shared_memory[];
  return dynamic_shared_memory;
}

QMM_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy from global to shared memory, if `wanted`. Otherwise neither address is touched.
QMM_DEVICE void CpAsync16(void* to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          SharedAddress(to)),
      "l"(from), "r"(int{wanted})
      : "memory");
}
QMM_DEVICE void CpAsync4(void* to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(
          SharedAddress(to)),
      "l"(from), "r"(int{wanted})
      : "memory");
}

QMM_DEVICE void CpAsyncCommitGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the thread's latest kPending groups of copies.
template <int kPending>
QMM_DEVICE void CpAsyncWaitGroup() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

QMM_DEVICE void BarWarpSync() { __syncwarp(); }

// Loads four 8 x 8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, which
// is `offset` bytes past `row`. A constant offset becomes part of the instruction.
QMM_DEVICE void Ldmatrix(uint32_t (&matrices)[4], const void* row, int offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(SharedAddress(row) + offset)
               : "memory");
}

// sums += a * b, where a is 16 x 16 and b is 16 x 8, both in BF16.
QMM_DEVICE void MmaBF16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// These work on pairs of BF16, subnormals included. There is no plain multiply before 9.0, so the
// first adds a negative zero.
QMM_DEVICE uint32_t MulBF16x2(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
  return product;
}
QMM_DEVICE uint32_t MaxBF16x2(uint32_t a, uint32_t b) {
  uint32_t larger;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

// One half of `pair` in both halves. Written so, it becomes an operand's modifier and costs
// nothing.
QMM_DEVICE uint32_t BothHalves(uint32_t pair, int half) {
  uint32_t both;
  if (half == 0) {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }" : "=r"(both) : "r"(pair));
  } else {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }" : "=r"(both) : "r"(pair));
  }
  return both;
}

// Each nibble of `selector` picks a byte of `word`, or with 4 a zero.
QMM_DEVICE uint32_t Prmt(uint32_t word, uint32_t selector) {
  return __byte_perm(word, 0, selector);
}

}  // namespace qmm::cuda::sm80
