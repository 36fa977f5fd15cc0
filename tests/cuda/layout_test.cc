#include "kernels/cuda/sm90/layout.h"

#include <gtest/gtest.h>

#include <set>
#include <utility>

namespace qmm::cuda {
namespace {

TEST(Layout, EveryFp4HalfUnpacksToItsFourCodes) {
  for (uint32_t codes = 0; codes < 1 << 16; ++codes) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
      word |= PackFp4Half(codes >> 4 * i & 0xF, i) | PackFp4Half(~codes >> 4 * i & 0xF, i) << 16;
    }
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = UnpackFp4Pair(word, i);
      ASSERT_EQ(ToBits(DecodeBF16(pair) * 0x1p126f), ToBits(DecodeE2M1(codes >> 4 * i & 0xF)));
      ASSERT_EQ(ToBits(DecodeBF16(pair >> 16) * 0x1p126f),
                ToBits(DecodeE2M1(~codes >> 4 * i & 0xF)));
    }
  }
}

// A 16-byte load serves eight lanes at once, if their chunks are in different banks.
TEST(Layout, BothKindsOfFragmentReadFp4WithoutBankConflicts) {
  for (int first_lane = 0; first_lane < 32; first_lane += 8) {
    for (int i = 0; i < 2; ++i) {
      std::set<int> bf16_banks;
      std::set<int> e4m3_banks;
      for (int lane = first_lane; lane < first_lane + 8; ++lane) {
        bf16_banks.insert(Fp4Chunk(lane / 4, lane % 4 + 4 * i) % 8);
        e4m3_banks.insert(Fp4Chunk(lane / 4, lane % 4 * 2 + i) % 8);
      }
      EXPECT_EQ(bf16_banks.size(), 8);
      EXPECT_EQ(e4m3_banks.size(), 8);
    }
  }
}

TEST(Layout, EveryPositiveNvFp4ScaleIsKeptExactly) {
  for (int code = 1; code < kE4M3Nan; ++code) {
    const float stored = DecodeBF16(PackNvFp4Scale(code) * 16 + kNvFp4ScaleBase);
    EXPECT_EQ(stored * 0x1p-126f * kNvFp4SumFactor, DecodeE4M3(code)) << code;
  }
}

TEST(Layout, ModelSizedWeightsTakeLittleMoreThanOnTheWire) {
  for (const Format format : kFormats) {
    if (format == Format::kFp8_1x128) continue;  // never weights
    for (const auto& [n, k] : {std::pair{4096, 4096}, {2880, 2880}, {128256, 4096}}) {
      const int64_t wire = CodeBytes(format, n, k) + ScaleBytes(format, n, k);
      EXPECT_LE(WeightsLayout(format, n, k).bytes, 1.05 * wire) << Name(format) << " " << n;
    }
  }
}

TEST(Layout, OffsetsPassFourGibibytes) {
  const WeightsLayout layout(Format::kFp8Row, 131073, 32768);
  EXPECT_GT(layout.RowIndex(255, 131072) * kStepK, int64_t{1} << 32);
  EXPECT_LT(layout.RowIndex(255, 131072) * kStepK, layout.bytes);
}

}  // namespace
}  // namespace qmm::cuda
