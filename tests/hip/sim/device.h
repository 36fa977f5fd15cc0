// The simulator's stand-in for kernels/hip/device.h, which documents these functions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "absl/status/status.h"
#include "kernels/formats/codec.h"
#include "kernels/gpu/runtime.h"
#include "kernels/hip/types.h"
#include "tests/hip/sim/mfma.h"
#include "tests/hip/sim/simulator.h"

#define QMM_INLINE
#define QMM_DEVICE inline
#define QMM_KERNEL(threads, blocks)
#define QMM_PARAMS(Type) const Type&
// A block has its host thread to itself, and finds what the block before it left.
#define QMM_SHARED static thread_local
#define QMM_UNROLL
#define QMM_NO_UNROLL

namespace qmm::gpu::device {

using sim::Opcode;
using sim::Site;

inline int ThreadIndex() { return sim::ThreadIndex(); }
inline uint32_t BlockIndex(Site site = Site::current()) { return sim::BlockIndex(site); }
inline int LaneIndex() { return ThreadIndex() & (kWaveSize - 1); }
inline int WaveIndex() { return ThreadIndex() / kWaveSize; }

inline void BlockBarrier(Site site = Site::current()) {
  sim::Issue({Opcode::kBlockBarrier, 0, site});
}

inline uint32_t ShuffleXor(uint32_t value, int lane_mask, Site site = Site::current()) {
  uint32_t result = 0;
  sim::Issue({Opcode::kShuffleXor, lane_mask, site, &value, &result});
  return result;
}

inline U32x2 Permlane16Swap(uint32_t first, uint32_t second, Site site = Site::current()) {
  const bool odd = (LaneIndex() & 16) != 0;
  const uint32_t received = ShuffleXor(odd ? first : second, 16, site);
  return odd ? U32x2{received, second} : U32x2{first, received};
}

inline void GridDependencyWait() {}
inline constexpr bool kLoadsArguments = true;
template <typename... T>
void FetchArguments(T... /*values*/) {}

template <typename T>
T Load(const T* from, Site site = Site::current()) {
  sim::CheckAccess(from, sizeof(T), alignof(T), site);
  ++sim::RunningReport().lane_loads;
  return *from;
}
template <typename T>
void Store(T* to, const T& value, Site site = Site::current()) {
  sim::CheckAccess(to, sizeof(T), alignof(T), site);
  ++sim::RunningReport().lane_stores;
  *to = value;
}

// One lane runs at a time, and launches on other threads have other buffers.
inline void AtomicMax(uint32_t* to, uint32_t value) { *to = std::max(*to, value); }
inline uint32_t AtomicIncrement(uint32_t* counter) { return (*counter)++; }
inline void AtomicAdd(uint64_t* to, uint64_t value) { Store(to, Load(to) + value); }

inline float Fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float FastExp(float x) { return std::exp(x); }
inline float FastDivide(float a, float b) { return a * (1 / b); }

inline uint32_t MaxHalves(uint32_t a, uint32_t b) {
  return std::max(a & 0xFFFF0000, b & 0xFFFF0000) | std::max(a & 0xFFFF, b & 0xFFFF);
}

inline float UnpackF16(uint16_t bits) { return DecodeF16(bits); }
inline uint32_t PackF16(float low, float high) {
  return EncodeF16(low) | uint32_t{EncodeF16(high)} << 16;
}
inline uint32_t PackBF16(float low, float high) {
  return EncodeBF16(low) | uint32_t{EncodeBF16(high)} << 16;
}

inline uint32_t PackE4M3(const float* x) {
  uint32_t codes = 0;
  for (int i = 0; i < 4; ++i) codes |= uint32_t{EncodeE4M3(x[i])} << 8 * i;
  return codes;
}

// Only the exponent of `scale` counts.
inline uint32_t PackE2M1(const float* x, float scale) {
  const float divisor = DecodeE8M0(ToBits(scale) >> 23);
  uint32_t codes = 0;
  for (int i = 0; i < 8; ++i) codes |= uint32_t{EncodeE2M1(x[i] / divisor)} << 4 * i;
  return codes;
}

template <typename Divide>
uint32_t PackE2M1(const float* x, Divide divide) {
  float quotients[8];
  for (int i = 0; i < 8; ++i) quotients[i] = divide(x[i], 1.0f);
  return PackE2M1(quotients, 1.0f);
}

template <typename Params>
absl::Status Launch(void (*kernel)(const Params&), NativeStream /*stream*/, uint32_t blocks,
                    int threads, const Params& params) {
  return sim::RunTraced(blocks, threads, [&] { kernel(params); });
}

template <typename T>
T& SharedMemory() {
  static_assert(sizeof(T) <= kLoadableLdsBytes);
  return *static_cast<T*>(sim::AllocateLds(sizeof(T)));
}

// These steer only the compiler and the hardware's choice among ready waves.
inline void SchedulingBarrier() {}
template <typename T>
void PinToRegister(T& /*value*/) {}
template <int kPriority>
void SetPriority() {}
inline uint32_t Uniform(uint32_t value) { return value; }
template <typename T>
T* InGlobalMemory(T* pointer) {
  return pointer;
}

inline void WaveBarrier(Site site = Site::current()) {
  sim::Issue({Opcode::kWaveBarrier, 0, site});
}

using BufferDescriptor = const void*;
inline BufferDescriptor MakeBuffer(const void* base) { return base; }

template <int kBytes>
void BufferLoadToLds(void* to, BufferDescriptor buffer, uint32_t lane_offset, uint32_t wave_offset,
                     Site site = Site::current()) {
  const sim::BufferAddress from = {buffer, wave_offset, lane_offset};
  sim::Issue({Opcode::kLoadToLds, kBytes, site, &from, to});
}

template <typename T>
T ReadLds(const T* from, Site site = Site::current()) {
  T value = {};
  sim::Issue({Opcode::kReadLds, sizeof(T), site, from, &value});
  return value;
}

template <int kInFlight>
void WaitForLoads(Site site = Site::current()) {
  sim::Issue({Opcode::kWaitForLoads, kInFlight, site});
}
template <int kInFlight>
void WaitForLdsReads(Site site = Site::current()) {
  sim::Issue({Opcode::kWaitForLdsReads, kInFlight, site});
}

template <Element kA, Element kB, int kSelectA = 0, int kSelectB = 0>
F32x4 MfmaScaled(const U32x4* a, const U32x4* b, F32x4 c, uint32_t scale_a, uint32_t scale_b,
                 Site site = Site::current()) {
  sim::MfmaLane lane = {a, b, c, static_cast<uint8_t>(scale_a >> 8 * kSelectA),
                        static_cast<uint8_t>(scale_b >> 8 * kSelectB)};
  sim::Issue({Opcode::kMfmaScaled, kA << 4 | kB, site, nullptr, &lane});
  return lane.c;
}

inline F32x4 MfmaBF16(U32x4 a, U32x4 b, F32x4 c, Site site = Site::current()) {
  sim::MfmaLane lane = {&a, &b, c};
  sim::Issue({Opcode::kMfmaBF16, 0, site, nullptr, &lane});
  return lane.c;
}

template <typename Value>
U32x4 JoinValues(Value value) {
  return U32x4{PackBF16(value(0), value(1)), PackBF16(value(2), value(3)),
               PackBF16(value(4), value(5)), PackBF16(value(6), value(7))};
}

inline float E4M3ToFloat(uint32_t codes) { return sim::kDecoded<DecodeE4M3>[codes & 0xFF]; }

inline U32x4 E4M3ToBF16(uint32_t low, uint32_t high) {
  return JoinValues([&](int i) { return E4M3ToFloat((i < 4 ? low : high) >> i % 4 * 8); });
}
inline U32x4 E2M1TimesToBF16(uint32_t codes, float scale) {
  return JoinValues([&](int i) { return sim::kDecoded<DecodeE2M1>[codes >> 4 * i & 0xF] * scale; });
}
inline U32x4 E2M1ToBF16(uint32_t codes, uint32_t e8m0) {
  return E2M1TimesToBF16(codes, DecodeE8M0(e8m0));
}

}  // namespace qmm::gpu::device
