#include "tests/hip/sim/mfma.h"

#include <cstring>

#include "kernels/formats/codec.h"

#ifdef __x86_64__
#define QMM_VECTOR_CLONES __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define QMM_VECTOR_CLONES
#endif

namespace qmm::sim {
namespace {

using gpu::device::Element;
using gpu::device::kWaveSize;

constexpr int kRows = 16;
constexpr int kBlockK = 32;

// 32 K of an operand, and each row's scale for them.
struct alignas(64) Block {
  float values[kBlockK][kRows];
  double scales[kRows];
};

// Lane 16 g + i holds part of row i, and the scale of block g whatever that part is.
void DecodeLane(Element element, int lane, const void* registers, uint8_t scale, Block* blocks) {
  const int row = lane % kRows;
  const int group = lane / kRows;
  const auto* bytes = static_cast<const uint8_t*>(registers);
  blocks[group].scales[row] = kDecoded<DecodeE8M0>[scale];
  if (element == gpu::device::kE2M1) {
    for (int i = 0; i < 16; ++i) {
      blocks[group].values[2 * i][row] = kDecoded<DecodeE2M1>[bytes[i] & 0xF];
      blocks[group].values[2 * i + 1][row] = kDecoded<DecodeE2M1>[bytes[i] >> 4];
    }
    return;
  }
  for (int run = 0; run < 2; ++run) {
    const int k = 64 * run + 16 * group;
    for (int i = 0; i < 16; ++i) {
      blocks[k / kBlockK].values[k % kBlockK + i][row] = kDecoded<DecodeE4M3>[bytes[16 * run + i]];
    }
  }
}

// Register r of lane 16 g + i accumulates row 4 g + r of `a` times row i of `b`.
QMM_VECTOR_CLONES void Accumulate(const Block* a, const Block* b, int blocks, MfmaLanes lanes) {
  for (int group = 0; group < 4; ++group) {
    double total[4][kRows] = {};
    for (int block = 0; block < blocks; ++block) {
      float sums[4][kRows] = {};
      for (int k = 0; k < kBlockK; ++k) {
#pragma GCC unroll 4
        for (int r = 0; r < 4; ++r) {
#pragma omp simd
          for (int i = 0; i < kRows; ++i) {
            sums[r][i] += a[block].values[k][4 * group + r] * b[block].values[k][i];
          }
        }
      }
      for (int r = 0; r < 4; ++r) {
#pragma omp simd
        for (int i = 0; i < kRows; ++i) {
          total[r][i] += sums[r][i] * a[block].scales[4 * group + r] * b[block].scales[i];
        }
      }
    }
    for (int i = 0; i < kRows; ++i) {
      gpu::device::F32x4& c = lanes[kRows * group + i]->c;
      c = gpu::device::F32x4{
          static_cast<float>(c[0] + total[0][i]), static_cast<float>(c[1] + total[1][i]),
          static_cast<float>(c[2] + total[2][i]), static_cast<float>(c[3] + total[3][i])};
    }
  }
}

void DecodeBF16Lane(int lane, const void* registers, Block& block) {
  uint16_t bits[8];
  std::memcpy(bits, registers, sizeof(bits));
  for (int i = 0; i < 8; ++i)
    block.values[lane / kRows * 8 + i][lane % kRows] = DecodeBF16(bits[i]);
  block.scales[lane % kRows] = 1;
}

}  // namespace

void MfmaScaled(Element a, Element b, MfmaLanes lanes) {
  Block a_blocks[4];
  Block b_blocks[4];
  for (int lane = 0; lane < kWaveSize; ++lane) {
    DecodeLane(a, lane, lanes[lane]->a, lanes[lane]->scale_a, a_blocks);
    DecodeLane(b, lane, lanes[lane]->b, lanes[lane]->scale_b, b_blocks);
  }
  Accumulate(a_blocks, b_blocks, 4, lanes);
}

void MfmaBF16(MfmaLanes lanes) {
  Block a;
  Block b;
  for (int lane = 0; lane < kWaveSize; ++lane) {
    DecodeBF16Lane(lane, lanes[lane]->a, a);
    DecodeBF16Lane(lane, lanes[lane]->b, b);
  }
  Accumulate(&a, &b, 1, lanes);
}

}  // namespace qmm::sim
