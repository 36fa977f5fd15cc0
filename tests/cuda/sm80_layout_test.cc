#include <gtest/gtest.h>

#include <random>
#include <set>
#include <utility>
#include <vector>

#include "kernels/cuda/sm80/layout.h"
#include "kernels/formats/scale.h"
#include "kernels/reference/host_matrix.h"

namespace qmm::cuda::sm80 {
namespace {

using reference::HostMatrix;

// Any codes and scales but NaN and negative scales. Some NVFP4 scales are zero.
HostMatrix RandomWeights(Format format, int rows, int cols) {
  std::mt19937 random(1);
  HostMatrix weights = HostMatrix::Quantized(format, rows, cols);
  for (uint8_t& code : weights.values) {
    do {
      code = random();
    } while (!IsFp4(format) && IsE4M3Nan(code));
  }
  for (uint8_t& scale : weights.scales) scale = random() % 8 == 0 ? 0 : random() % kE4M3Nan;
  return weights;
}

// What a lane makes of the packed words, with its block scale, for one half of one register.
float Unpacked(const std::vector<uint32_t>& packed, Format format, const WeightsLayout& layout,
               int64_t step, int lane, int fragment, int reg, int half) {
  const int own_word = (4 * fragment + reg) / RegistersPerWord(format);
  const uint32_t word =
      packed[step * StepCodeBytes(format) / 4 + (own_word / 4 * kLanes + lane) * 4 + own_word % 4];
  const uint32_t pair = IsFp4(format) ? UnpackFp4Pair(word, reg) : UnpackFp8Pair(word, reg);
  const float code = DecodeBF16(pair >> 16 * half) * (IsFp4(format) ? 0x1p126f : 0x1p120f);
  if (layout.step_scale_bytes == 0) return code;

  const uint32_t* scales = &packed[(layout.scales_offset + step * layout.step_scale_bytes) / 4];
  if (format == Format::kFp8_128x128) return code * FromBits(scales[0]);
  const int blocks = kStepCols / BlockCols(format);
  const uint8_t scale =
      scales[(lane >> layout.scale_lane_shift) * blocks + fragment * blocks / 8] >>
      8 * (fragment % 2 * 2 + reg % 2);
  if (IsMx(format)) return code * DecodeE8M0(scale);
  return code * (DecodeBF16(scale * 16 + kNvFp4ScaleBase) * 0x1p-126f * kNvFp4SumFactor);
}

TEST(Sm80Layout, EachLaneFindsItsWeightsAndZerosPastTheEdges) {
  constexpr int kRows = 147;
  constexpr int kCols = 201;
  for (const Format format : kFormats) {
    if (format == Format::kFp8_1x128) continue;  // never weights
    const HostMatrix weights = RandomWeights(format, kRows, kCols);
    const Matrix source = weights.view();
    const WeightsLayout layout(format, kRows, kCols);
    std::vector<uint32_t> packed(layout.bytes / 4);
    for (int64_t i = 0; i < std::ssize(packed); ++i) packed[i] = PackedWord(source, layout, i);

    for (int step = 0; step < layout.panels * layout.steps; ++step) {
      for (int i = 0; i < kPanelRows * kStepCols; ++i) {
        const int lane = i / 64;
        const int fragment = i / 8 % 8;
        const int reg = i / 2 % 4;
        const int row = step / layout.steps * kPanelRows + FragmentRow(lane, fragment, reg);
        const int col = step % layout.steps * kStepCols + FragmentCol(lane, fragment, reg) + i % 2;
        float wanted = 0;
        if (row < kRows && col < kCols) {
          const uint8_t code = reference::GetCode(source, row, col);
          wanted = IsFp4(format) ? DecodeE2M1(code) : DecodeE4M3(code);
          if (BlockCols(format) != kWholeAxis) wanted *= reference::Multiplier(source, row, col);
        }
        ASSERT_EQ(Unpacked(packed, format, layout, step, lane, fragment, reg, i % 2), wanted)
            << Name(format) << " [" << row << ", " << col << "]";
      }
    }
  }
}

TEST(Sm80Layout, EveryFp8HalfUnpacksToItsTwoCodes) {
  const auto bits_of = [](uint32_t code) { return ToBits(E4M3::Decode(code)); };
  for (uint32_t codes = 0; codes < 1 << 16; ++codes) {
    uint32_t word = 0;
    for (int reg = 0; reg < 2; ++reg) {
      word |= PackFp8Half(codes >> 8 * reg & 0xFF, reg) | PackFp8Half(~codes >> 8 * reg & 0xFF, reg)
                                                              << 16;
    }
    for (int reg = 0; reg < 2; ++reg) {
      const uint32_t pair = UnpackFp8Pair(word, reg);
      ASSERT_EQ(ToBits(DecodeBF16(pair) * 0x1p120f), bits_of(codes >> 8 * reg & 0xFF));
      ASSERT_EQ(ToBits(DecodeBF16(pair >> 16) * 0x1p120f), bits_of(~codes >> 8 * reg & 0xFF));
    }
  }
}

// In the PTX manual, element i of a lane's A operand of m16n8k16 is in row lane / 4, plus 8 for i
// of 2, 3, 6 and 7, and in column lane % 4 * 2 + i % 2, plus 8 from i = 4.
TEST(Sm80Layout, AFragmentIsAnOperandOfMma) {
  std::set<int> rows;
  for (int fragment = 0; fragment < 8; ++fragment) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int operand_row = lane / 4 + (i < 2 || i == 4 || i == 5 ? 0 : 8);
        const int operand_col = lane % 4 * 2 + i % 2 + (i < 4 ? 0 : 8);
        const int row = FragmentRow(lane, fragment, i / 2);
        EXPECT_EQ(row, operand_row % 8 * 4 + fragment % 2 * 2 + operand_row / 8);
        EXPECT_EQ(FragmentCol(lane, fragment, i / 2) + i % 2, fragment / 2 * 16 + operand_col);
        rows.insert(row);
      }
    }
  }
  EXPECT_EQ(rows.size(), kPanelRows);
}

// A lane gets columns lane % 4 * 2 and the next of row lane / 4 of each matrix. Two matrices make a
// B operand if they have the same eight rows of activations, and columns 0 to 7 and then 8 to 15.
TEST(Sm80Layout, LdmatrixLoadsTwoOperandsWithoutBankConflicts) {
  for (int slice = 0; slice < 4; ++slice) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      std::set<int> banks;
      for (int row = 0; row < 8; ++row) {
        const int chunk = LdmatrixChunk(8 * matrix + row, slice);
        EXPECT_EQ(chunk, ActivationChunk(matrix / 2 * 8 + row, 2 * slice + matrix % 2));
        EXPECT_EQ(chunk / 8, matrix / 2 * 8 + row);
        banks.insert(chunk % 8);
      }
      EXPECT_EQ(banks.size(), 8);
    }
  }
}

TEST(Sm80Layout, ModelSizedWeightsTakeLittleMoreThanOnTheWire) {
  for (const Format format : kFormats) {
    if (format == Format::kFp8_1x128) continue;
    for (const auto& [n, k] : {std::pair{4096, 4096}, {2880, 2880}, {131073, 32768}}) {
      const int64_t wire = CodeBytes(format, n, k) + ScaleBytes(format, n, k);
      const int64_t packed = WeightsLayout(format, n, k).bytes;
      EXPECT_LE(packed, 1.03 * wire) << Name(format) << " " << n;
      EXPECT_GE(packed, CodeBytes(format, n, k)) << Name(format) << " " << n;
    }
  }
}

}  // namespace
}  // namespace qmm::cuda::sm80
