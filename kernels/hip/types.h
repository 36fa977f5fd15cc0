// The vocabulary of the instruction wrappers, which the real ones and the simulator's share.
#pragma once

#include <cstdint>

namespace qmm::gpu::device {

inline constexpr int kWaveSize = 64;
inline constexpr int kLdsBytes = 160 << 10;

// Adjacent registers of one lane.
using U32x2 = uint32_t __attribute__((vector_size(8)));
using U32x4 = uint32_t __attribute__((vector_size(16)));
using F32x4 = float __attribute__((vector_size(16)));

// An operand's type, as the scaled MFMA encodes it.
enum Element : int { kE4M3 = 0, kE2M1 = 4 };

}  // namespace qmm::gpu::device
