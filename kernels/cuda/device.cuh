// What the shared kernels in kernels/gpu need of an architecture, here for CUDA. They are compiled
// with subnormals on, IEEE division, and no contraction of multiplies and adds, once for sm_90a and
// once for compute_80.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cuda/launch.h"
#include "kernels/formats/codec.h"

#define QMM_DEVICE __device__ __forceinline__
// `blocks` is how many should fit one multiprocessor; a hint.
#define QMM_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define QMM_PARAMS(Type) const __grid_constant__ Type
#define QMM_SHARED __shared__
#define QMM_UNROLL _Pragma("unroll")
#define QMM_NO_UNROLL _Pragma("unroll 1")

namespace qmm::gpu::device {

inline constexpr int kWaveSize = 32;

QMM_DEVICE int ThreadIndex() { return static_cast<int>(threadIdx.x); }
QMM_DEVICE uint32_t BlockIndex() { return blockIdx.x; }
QMM_DEVICE void BlockBarrier() { __syncthreads(); }

// Every lane of the wave must call it.
QMM_DEVICE uint32_t ShuffleXor(uint32_t value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}

// Programmatic dependent launch: a kernel may start before the previous kernel in its stream has
// finished. It must call this before it touches memory that other kernels use. The call waits for
// the previous kernel, and then lets the next kernel start. Launch never starts compute_80 code
// early.
QMM_DEVICE void GridDependencyWait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Whether a kernel must load its parameters, and a request to load these values of them by here,
// all at once. CUDA's instructions read them straight from the constant bank.
inline constexpr bool kLoadsArguments = false;
template <typename... T>
QMM_DEVICE void FetchArguments(T... /*values*/) {}

// Global memory, at the type's own alignment.
template <typename T>
QMM_DEVICE T Load(const T* from) {
  return *from;
}
template <typename T>
QMM_DEVICE void Store(T* to, const T& value) {
  *to = value;
}

// Relaxed. The first takes global or shared memory.
QMM_DEVICE void AtomicMax(uint32_t* to, uint32_t value) { atomicMax(to, value); }
QMM_DEVICE void AtomicAdd(uint64_t* to, uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), value);
}

// Adds one to a counter in shared memory, and returns its old value.
QMM_DEVICE uint32_t AtomicIncrement(uint32_t* counter) { return atomicAdd(counter, 1); }

// Approximate. A finite number over infinity is zero.
QMM_DEVICE float FastExp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}
QMM_DEVICE float FastDivide(float a, float b) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
  return a * reciprocal;
}

QMM_DEVICE float Fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }

// The unsigned maximum of each 16-bit half.
QMM_DEVICE uint32_t MaxHalves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

QMM_DEVICE float UnpackF16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// To nearest even, overflowing to infinity.
QMM_DEVICE uint32_t PackF16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
QMM_DEVICE uint32_t PackBF16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Four finite values, x[0] lowest. To nearest even, saturating, with the sign of zero.
QMM_DEVICE uint32_t PackE4M3(const float* x) {
  uint32_t codes = 0;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high;\n"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
#else
  QMM_UNROLL
  for (int i = 0; i < 4; ++i) codes |= uint32_t{EncodeE4M3(x[i])} << 8 * i;
#endif
  return codes;
}

// Eight values, each divided by a scale, likewise. `divide(value, k)` is value / (k * scale), for a
// small power of two k.
//
// Hopper has no such instruction. The code of a magnitude v up to 8 is the least of round(2 v),
// round(v + 2) and ceil(v / 5) + 5, and a multiply-add onto 2^23 rounds each of them to an integer
// in a float's low bits. Working on v / 8 lets the division's last instruction saturate.
template <typename Divide>
QMM_DEVICE uint32_t PackE2M1(const float* x, Divide divide) {
  constexpr float kAnchor = 0x1p23f;
  constexpr float kJustUnderEightFifths = 0x1.999998p0f;
  uint32_t codes = 0;
  QMM_UNROLL
  for (int i = 7; i >= 0; --i) {
    const float eighth = __saturatef(divide(fabsf(x[i]), 8.0f));
    const uint32_t anchored =
        __vimin3_u32(ToBits(Fma(eighth, 16.0f, kAnchor)), ToBits(Fma(eighth, 8.0f, kAnchor + 2)),
                     ToBits(__fmaf_ru(eighth, kJustUnderEightFifths, kAnchor + 5)));
    codes = __funnelshift_l(ToBits(x[i]), codes, 1) * 8 + anchored;
  }
  return codes - ToBits(kAnchor) * 0x11;  // the other six anchors were shifted out
}

template <typename Params>
absl::Status Launch(void (*kernel)(Params), NativeStream stream, uint32_t blocks, int threads,
                    const Params& params) {
  return cuda::Launch(reinterpret_cast<const void*>(kernel), stream,
                      {.blocks = blocks, .threads = threads}, &params);
}

}  // namespace qmm::gpu::device
