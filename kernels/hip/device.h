// The gfx950 instructions that kernels use, and the only code that the simulator replaces. The
// first part is what kernels/gpu asks of any architecture, as kernels/cuda/device.cuh describes it;
// the second is for the GEMMs. All of it is compiler builtins, so no device library is needed.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cstdint>
#include <numbers>
#include <type_traits>

#include "absl/status/status.h"
#include "kernels/formats/codec.h"
#include "kernels/hip/launch.h"
#include "kernels/hip/types.h"

#if defined(__HIP_DEVICE_COMPILE__) && !defined(__gfx950__)
#error "These kernels are for gfx950 only"
#endif

#define QMM_INLINE __attribute__((always_inline))
#define QMM_DEVICE __attribute__((device)) inline QMM_INLINE
// The occupancy hint is tuned for CUDA's register file, and is not passed on.
#define QMM_KERNEL(threads, blocks) __attribute__((global, amdgpu_flat_work_group_size(1, threads)))
#define QMM_PARAMS(Type) const Type
#define QMM_SHARED __attribute__((shared))
#define QMM_UNROLL _Pragma("unroll")
#define QMM_NO_UNROLL _Pragma("unroll 1")

namespace qmm::gpu::device {

using F32x2 = float __attribute__((vector_size(8)));
using BF16x2 = __bf16 __attribute__((vector_size(4)));
using BF16x8 = __bf16 __attribute__((vector_size(16)));

QMM_DEVICE int ThreadIndex() { return __builtin_amdgcn_workitem_id_x(); }
QMM_DEVICE uint32_t BlockIndex() { return __builtin_amdgcn_workgroup_id_x(); }
QMM_DEVICE int LaneIndex() { return ThreadIndex() % kWaveSize; }
QMM_DEVICE int WaveIndex() { return __builtin_amdgcn_readfirstlane(ThreadIndex() / kWaveSize); }

QMM_DEVICE void BlockBarrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// v_permlane16_swap: the odd groups of 16 lanes in `first` trade places with the even groups in
// `second`. Returns the two registers.
QMM_DEVICE U32x2 Permlane16Swap(uint32_t first, uint32_t second) {
  const auto swapped = __builtin_amdgcn_permlane16_swap(first, second, false, false);
  return U32x2{swapped[0], swapped[1]};
}

// A data-parallel primitive (DPP): a move between the lanes of a group of 16.
template <int kControl>
QMM_DEVICE uint32_t MoveDpp(uint32_t value) {
  return __builtin_amdgcn_update_dpp(0u, value, kControl, 0xF, 0xF, true);
}

// A mask that is a constant power of two, as in a reduction, needs no round trip through LDS.
QMM_DEVICE uint32_t ShuffleXor(uint32_t value, int lane_mask) {
  const bool upper = (LaneIndex() & lane_mask) != 0;
  switch (lane_mask) {
    case 1:
      return MoveDpp<0xB1>(value);  // quad_perm:[1,0,3,2]
    case 2:
      return MoveDpp<0x4E>(value);  // quad_perm:[2,3,0,1]
    case 4:
      return MoveDpp<0x141>(MoveDpp<0x1B>(value));  // quad_perm:[3,2,1,0], then row_half_mirror
    case 8:
      return MoveDpp<0x128>(value);  // row_ror:8
    case 16:
      return Permlane16Swap(value, value)[upper ? 0 : 1];
    case 32:
      return __builtin_amdgcn_permlane32_swap(value, value, false, false)[upper ? 0 : 1];
    default:
      return __builtin_amdgcn_ds_bpermute((LaneIndex() ^ lane_mask) * 4, value);
  }
}

// Left alone, the compiler loads each parameter near its use, and waits for each in turn.
inline constexpr bool kLoadsArguments = true;
template <typename... T>
QMM_DEVICE void FetchArguments(T... values) {
  ([](T value) QMM_INLINE { asm volatile("" : : "s"(value)); }(values), ...);
}

// HIP has no dependent launch, so the kernels of one stream never overlap.
QMM_DEVICE void GridDependencyWait() {}

template <typename T>
QMM_DEVICE T Load(const T* from) {
  return *from;
}
template <typename T>
QMM_DEVICE void Store(T* to, const T& value) {
  *to = value;
}

QMM_DEVICE void AtomicMax(uint32_t* to, uint32_t value) {
  __hip_atomic_fetch_max(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
QMM_DEVICE uint32_t AtomicIncrement(uint32_t* counter) {
  return __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}
QMM_DEVICE void AtomicAdd(uint64_t* to, uint64_t value) {
  __hip_atomic_fetch_add(to, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

QMM_DEVICE float Fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
QMM_DEVICE float FastExp(float x) {
  return __builtin_amdgcn_exp2f(x * std::numbers::log2e_v<float>);
}
QMM_DEVICE float FastDivide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }

QMM_DEVICE uint32_t MaxHalves(uint32_t a, uint32_t b) {
  using U16x2 = uint16_t __attribute__((vector_size(4)));
  return __builtin_bit_cast(uint32_t, __builtin_elementwise_max(__builtin_bit_cast(U16x2, a),
                                                                __builtin_bit_cast(U16x2, b)));
}

QMM_DEVICE float UnpackF16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

QMM_DEVICE uint32_t PackF16(float low, float high) {
  using F16x2 = _Float16 __attribute__((vector_size(4)));
  return __builtin_bit_cast(uint32_t, __builtin_convertvector(F32x2{low, high}, F16x2));
}
QMM_DEVICE uint32_t PackBF16(float low, float high) {
  return __builtin_bit_cast(uint32_t, __builtin_convertvector(F32x2{low, high}, BF16x2));
}

// The instruction turns what is out of range into NaN, hence the clamp.
QMM_DEVICE uint32_t PackE4M3(const float* x) {
  const auto at = [&](int i) { return __builtin_amdgcn_fmed3f(x[i], -kE4M3Max, kE4M3Max); };
  const uint32_t low = __builtin_amdgcn_cvt_pk_fp8_f32(at(0), at(1), 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(at(2), at(3), low, true);
}

// The instruction itself divides by a power of two only.
template <typename Divide>
QMM_DEVICE uint32_t PackE2M1(const float* x, Divide divide) {
  const auto at = [&](int i) { return divide(x[i], 1.0f); };
  uint32_t codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0, at(0), at(1), 1.0f, 0);
  // AMD asks for an idle cycle after each of these. Clang gives one only to bytes 1 to 3.
  asm("s_nop 0" : "+v"(codes));
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, at(2), at(3), 1.0f, 1);
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, at(4), at(5), 1.0f, 2);
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, at(6), at(7), 1.0f, 3);
}

template <typename Params>
absl::Status Launch(void (*kernel)(Params), NativeStream stream, uint32_t blocks, int threads,
                    const Params& params) {
  return hip::Launch(reinterpret_cast<const void*>(kernel), stream, blocks, threads, &params);
}

// The GEMMs' part. Whole waves call the functions that touch LDS, wait or multiply.

// The workgroup's LDS, as one uninitialized T, which only BufferLoadToLds and ReadLds may touch.
template <typename T>
QMM_DEVICE T& SharedMemory() {
  alignas(256) QMM_SHARED T memory;
  return memory;
}

// The compiler moves nothing across this.
QMM_DEVICE void SchedulingBarrier() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_sched_barrier(0);
}

// The compiler computes the value by here, rather than nearer to its use.
template <typename T>
QMM_DEVICE void PinToRegister(T& value) {
  asm volatile("" : "+v"(value));
}

// The bare s_barrier. It waits for no memory, and waves may meet at different calls.
QMM_DEVICE void WaveBarrier() {
  SchedulingBarrier();
  __builtin_amdgcn_s_barrier();
  SchedulingBarrier();
}

template <int kPriority>
QMM_DEVICE void SetPriority() {
  SchedulingBarrier();
  __builtin_amdgcn_s_setprio(kPriority);
  SchedulingBarrier();
}

// Tells the compiler that a value is the same in all lanes, and so belongs in a scalar register.
QMM_DEVICE uint32_t Uniform(uint32_t value) { return __builtin_amdgcn_readfirstlane(value); }

// Tells the compiler that a pointer which was read from memory does not point into LDS, so that
// accesses through it are global_ instructions and not flat_ ones.
template <typename T>
QMM_DEVICE T* InGlobalMemory(T* pointer) {
  using GlobalPointer = __attribute__((address_space(1))) T*;
  return (T*)reinterpret_cast<GlobalPointer>(reinterpret_cast<uintptr_t>(pointer));
}

// A raw buffer of kOutOfRange bytes from `base`, which is the same in all lanes.
using BufferDescriptor = U32x4;
QMM_DEVICE BufferDescriptor MakeBuffer(const void* base) {
  constexpr uint32_t kDataFormat32 = 4 << 15;
  const auto address = reinterpret_cast<uintptr_t>(base);
  return U32x4{Uniform(address), Uniform(address >> 32 & 0xFFFF), kOutOfRange, kDataFormat32};
}

// Starts to copy kBytes for each lane, from `lane_offset` + `wave_offset` in the buffer to the
// wave's `to` + kBytes * lane. A lane whose own offset is kOutOfRange or more gets zeros. For any
// other lane the sum must be in range, since AMD's documents differ on whether the sum is checked.
//
// This is assembly because the compiler, if it saw the copy, would wait for it before every read of
// LDS. The s_nop gives the idle cycles that a fresh m0 needs (one), or a fresh descriptor (five).
template <int kBytes>
  requires(kBytes == 4 || kBytes == 16)
QMM_DEVICE void BufferLoadToLds(void* to, BufferDescriptor buffer, uint32_t lane_offset,
                                uint32_t wave_offset) {
  __builtin_assume(__builtin_amdgcn_is_shared(to));  // Spares the conversion its null check.
  using LdsPointer = __attribute__((address_space(3))) void*;
  const uint32_t lds_address = Uniform(reinterpret_cast<uintptr_t>((LdsPointer)to));
  if constexpr (kBytes == 16) {
    asm volatile("s_mov_b32 m0, %0\n s_nop 3\n buffer_load_dwordx4 %1, %2, %3 offen lds"
                 :
                 : "s"(lds_address), "v"(lane_offset), "s"(buffer), "s"(Uniform(wave_offset))
                 : "memory");
  } else {
    asm volatile("s_mov_b32 m0, %0\n s_nop 3\n buffer_load_dword %1, %2, %3 offen lds"
                 :
                 : "s"(lds_address), "v"(lane_offset), "s"(buffer), "s"(Uniform(wave_offset))
                 : "memory");
  }
}

template <typename T>
QMM_DEVICE T ReadLds(const T* from) {
  return *from;
}

// Waits until all but the wave's latest kInFlight loads into LDS have landed. Other waves can rely
// on that after the next barrier.
template <int kInFlight>
  requires(kInFlight <= kMaxLoadsInFlight)
QMM_DEVICE void WaitForLoads() {
  asm volatile("s_waitcnt vmcnt(%0)" : : "n"(kInFlight) : "memory");
}

// Likewise for reads of LDS, before a refill. The compiler itself waits before it uses a result.
template <int kInFlight>
  requires(kInFlight < 16)
QMM_DEVICE void WaitForLdsReads() {
  SchedulingBarrier();
  __builtin_amdgcn_s_waitcnt(0xC07F | kInFlight << 8);  // lgkmcnt; the other counts at their limits
  SchedulingBarrier();
}

// c + a * b^T, 16 x 16 x 128. An E4M3 operand is two U32x4 and an E2M1 operand one. Byte kSelect of
// a lane's scale is the E8M0 scale of its row, for the 32 K that its group of 16 lanes numbers.
template <Element kA, Element kB, int kSelectA = 0, int kSelectB = 0>
QMM_DEVICE F32x4 MfmaScaled(const U32x4* a, const U32x4* b, F32x4 c, uint32_t scale_a,
                            uint32_t scale_b) {
  using I32x8 = int __attribute__((vector_size(32)));
  const auto join = [](U32x4 low, U32x4 high) {
    return __builtin_bit_cast(I32x8, __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7));
  };
  // Scales must be in vector registers, but Clang 20 would put a uniform one in a scalar register.
  asm("" : "+v"(scale_a));
  asm("" : "+v"(scale_b));
  return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      join(a[0], kA == kE4M3 ? a[1] : U32x4{}), join(b[0], kB == kE4M3 ? b[1] : U32x4{}), c, kA, kB,
      kSelectA, scale_a, kSelectB, scale_b);
}

// c + a * b^T, 16 x 16 x 32.
QMM_DEVICE F32x4 MfmaBF16(U32x4 a, U32x4 b, F32x4 c) {
  return __builtin_amdgcn_mfma_f32_16x16x32_bf16(__builtin_bit_cast(BF16x8, a),
                                                 __builtin_bit_cast(BF16x8, b), c, 0, 0, 0);
}

// Four words of two BF16 each, made by pair(0) to pair(3) with the index as a constant.
template <typename Pair>
QMM_DEVICE U32x4 JoinPairs(Pair pair) {
  return U32x4{__builtin_bit_cast(uint32_t, pair(std::integral_constant<int, 0>())),
               __builtin_bit_cast(uint32_t, pair(std::integral_constant<int, 1>())),
               __builtin_bit_cast(uint32_t, pair(std::integral_constant<int, 2>())),
               __builtin_bit_cast(uint32_t, pair(std::integral_constant<int, 3>()))};
}

// Eight codes as BF16, lowest first: as they are, times an E8M0 scale, or times any scale.
QMM_DEVICE U32x4 E4M3ToBF16(uint32_t low, uint32_t high) {
  return JoinPairs([&](auto i) {
    return __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(i < 2 ? low : high, 1.0f, i.value % 2 == 1);
  });
}
QMM_DEVICE U32x4 E2M1ToBF16(uint32_t codes, uint32_t e8m0) {
  return JoinPairs([&](auto i) {
    return __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, FromBits(e8m0 << 23), i.value);
  });
}
QMM_DEVICE U32x4 E2M1TimesToBF16(uint32_t codes, float scale) {
  return JoinPairs([&](auto i) {
    const auto values = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, 1.0f, i.value);
    return PackBF16(values[0] * scale, values[1] * scale);
  });
}

// The value of the lowest byte's code.
QMM_DEVICE float E4M3ToFloat(uint32_t codes) { return __builtin_amdgcn_cvt_f32_fp8(codes, 0); }

}  // namespace qmm::gpu::device
