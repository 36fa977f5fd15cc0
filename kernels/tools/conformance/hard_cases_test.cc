// Small inputs that have broken other kernels. The answers are written out, not computed.

#include <cmath>
#include <utility>

#include "kernels/formats/codec.h"
#include "kernels/tools/conformance/fixtures.h"

namespace qmm::conformance {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr FormatPair kFp8Rows = {Format::kFp8Row, Format::kFp8Row};

// Holds a product to the reference, and to `wanted` everywhere.
absl::Status ProductIs(float wanted, Stream& stream, GemmJob job, HostMatrix weights) {
  QMM_ASSIGN_OR_RETURN(const HostMatrix got, CheckProduct(stream, std::move(job),
                                                          {std::move(weights)}, Tolerance::kExact));
  return SameBits(got, Filled(got.dtype, got.rows, got.cols, wanted));
}

class HardCase : public BackendTest {};
class HardFormat : public FormatTest {};
class HardPair : public PairTest {};
FOR_EVERY_FORMAT(HardFormat);
FOR_EVERY_PAIR(HardPair);

HostMatrix ZerosAboveOnes() {
  return Tabulate(DType::kBF16, 2, 64, [](int64_t row, int64_t) { return row; });
}

TEST_P(HardFormat, ZeroAmax) {
  ASSERT_OK_AND_ASSIGN(const auto got, CheckQuantize(stream(), {{ZerosAboveOnes(), {format_}}}));
  for (int64_t col = 0; col < 64; ++col) {
    ASSERT_EQ(reference::GetCode(got[0].view(), 0, col), 0) << col;
    ASSERT_TRUE(IsFinite(reference::Multiplier(got[0].view(), 0, col))) << col;
  }
  ASSERT_OK(CheckBothModes(stream(), {{Filled(DType::kBF16, 2, 64, 0), {format_}}}));
}

TEST_P(HardPair, ZeroRowGivesTheBias) {
  const GemmJob job = {ZerosAboveOnes(), {a_format_}, Row(DType::kF32, {0.3f})};
  ASSERT_OK_AND_ASSIGN(
      const HostMatrix got,
      CheckProduct(stream(), job, {Constant(b_format_, 1, 64, 1)}, Tolerance::kRandomData));
  EXPECT_EQ(reference::GetElement(got.view(), 0, 0), 0.3f);
}

TEST_F(HardCase, Saturation) {
  SKIP_UNLESS_SERVED(Format::kFp8Tensor);
  const QuantizeJob job = {Row(DType::kF32, {448, 465, 1000, -1000}), {Format::kFp8Tensor, 1.0f}};
  ASSERT_OK_AND_ASSIGN(const auto got, CheckQuantize(stream(), {job}));
  EXPECT_EQ(got[0].values, (Bytes{0x7E, 0x7E, 0x7E, 0xFE}));
}

TEST_F(HardCase, Fp4Ties) {
  SKIP_UNLESS_SERVED(Format::kMxFp4);
  const HostMatrix x = Row(DType::kBF16, {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6});
  ASSERT_OK_AND_ASSIGN(const auto got, CheckQuantize(stream(), {{x, {Format::kMxFp4}}}));
  EXPECT_EQ(got[0].values, (Bytes{0x20, 0x42, 0x64, 0x76}));
}

TEST_F(HardCase, MxExponent) {
  SKIP_UNLESS_SERVED(Format::kMxFp4);
  const HostMatrix x = HostMatrix::FromFloats(DType::kBF16, 3, 1, std::array{5.5f, 6.5f, 7.0f});
  for (const auto& [rule, scales] : {std::pair{MxScaleRule::kFloor, Bytes{127, 127, 127}},
                                     {MxScaleRule::kRceil, {127, 128, 128}},
                                     {MxScaleRule::kEven, {127, 127, 128}}}) {
    const QuantizeOptions options = {.format = Format::kMxFp4, .mx_scale_rule = rule};
    ASSERT_OK_AND_ASSIGN(const auto got, CheckQuantize(stream(), {{x, options}}));
    EXPECT_EQ(got[0].scales, scales);
  }
}

TEST_F(HardCase, E8M0Ends) {
  SKIP_UNLESS_SERVED(Format::kMxFp4);
  HostMatrix sixes = Constant(Format::kMxFp4, 2, 1, 6);
  sixes.scales = {0, 255};
  ASSERT_OK_AND_ASSIGN(const HostMatrix got, CheckDequantize(stream(), sixes, DType::kF32));
  EXPECT_EQ(reference::GetElement(got.view(), 0, 0), 0x6p-127f);
  EXPECT_TRUE(IsNan(reference::GetElement(got.view(), 1, 0)));
}

// A back end may fold MXFP4's scales into FP8 codes, but only while E4M3 holds the products. Each
// row has every code under two scales, and then a block of zeros whose scale is far from both.
TEST_F(HardCase, Mxfp4ScalesFarApartInARow) {
  constexpr FormatPair kPair = {Format::kFp8Row, Format::kMxFp4};
  SKIP_UNLESS_SERVED(kPair);
  for (const int apart : {0, 11, 12, 15, 40}) {
    HostMatrix weights = Constant(Format::kMxFp4, 20, 96, 0);
    for (int row = 0; row < weights.rows; ++row) {
      for (int col = 0; col < 64; ++col) {
        reference::SetCode(weights.view(), row, col, (row + col + col / 16) % 16);
      }
      const int least = 70 + 3 * row;
      weights.scales[3 * row + row % 2] = least;
      weights.scales[3 * row + 1 - row % 2] = least + (row == 13 ? apart : apart % 12);
      weights.scales[3 * row + 2] = row % 2 == 0 ? 0 : 200;
    }
    ASSERT_OK(CheckProduct(stream(), {Identity(Format::kFp8Row, 96)}, {weights}, Tolerance::kExact))
        << "2^" << apart << " apart";
  }
}

TEST_F(HardCase, AMaximumKeepsNan) {
  SKIP_UNLESS_SERVED(Format::kMxFp4);
  HostMatrix x = Filled(DType::kBF16, 1, 64, 1);
  SetCodeValue(x, 0, 1, NAN);
  ASSERT_OK_AND_ASSIGN(const auto got, CheckQuantize(stream(), {{x, {Format::kMxFp4}}}));
  EXPECT_EQ(got[0].scales, (Bytes{0xFF, 125}));
}

TEST_P(HardFormat, EveryRowLength) {
  const int step = settings.size == Size::kSmall && format_ != Format::kNvFp4 ? 23 : 1;
  for (int cols = 1; cols <= 300; cols += step) {
    ASSERT_OK(CheckQuantize(stream(), {{Activations(random_, DType::kBF16, 1, cols), {format_}}}));
  }
}

TEST_P(HardPair, AbsentBlockScalesAreOne) {
  ASSERT_OK(
      ProductIs(128, stream(), {Constant(a_format_, 1, 128, 1)}, Constant(b_format_, 1, 128, 1)));
}

// The first product leaves NaN in whatever the back end pools.
TEST_P(HardPair, DirtyPadding) {
  HostMatrix dirt = Constant(a_format_, 8, 256, 1);
  std::ranges::fill(dirt.values, a_format_ == Format::kDense ? 0xFF : 0x7F);
  std::ranges::fill(dirt.scales, IsNvFp4(a_format_) ? 0x7F : 0xFF);
  for (const int k : {64, 17}) {
    ASSERT_OK(CheckProduct(stream(), {dirt}, {Constant(b_format_, 24, 256, 6), {}, true},
                           Tolerance::kExact));
    ASSERT_OK(ProductIs(k, stream(), {Constant(a_format_, 1, k, 1)}, Constant(b_format_, 3, k, 1)));
  }
}

TEST_F(HardCase, RaggedShape) {
  SKIP_UNLESS_SERVED(kFp8Rows);
  HostMatrix a = Constant(Format::kFp8Row, 257, 1368, 1);
  for (int row = 0; row < 257; ++row) SetScale(a, row, row + 1);
  ASSERT_OK_AND_ASSIGN(
      const HostMatrix got,
      CheckProduct(stream(), {a}, {Constant(Format::kFp8Row, 17, 1368, 1)}, Tolerance::kExact));
  ASSERT_OK(SameBits(
      got, Tabulate(DType::kF32, 257, 17, [](int64_t row, int64_t) { return 1368 * (row + 1); })));
}

TEST_F(HardCase, ATensorScaleBelongsToOneRequest) {
  SKIP_UNLESS_SERVED(Format::kFp8Tensor);
  const auto job = [](const std::vector<float>& values) {
    return QuantizeJob{Row(DType::kBF16, values), {Format::kFp8Tensor}};
  };
  ASSERT_OK_AND_ASSIGN(const auto got,
                       CheckQuantize(stream(), {job({57344}), job({1, 0x1p-10f}), job({NAN})}));
  EXPECT_EQ(got[1].values, (Bytes{0x7E, 0x2E}));
}

TEST_P(HardPair, OuterScalesApplyOneAtATime) {
  const auto has_outer_scale = [](Format f) { return HasTensorScale(f) || f == Format::kFp8Row; };
  if (!has_outer_scale(a_format_) || !has_outer_scale(b_format_)) {
    GTEST_SKIP() << "one operand has no row, tensor or global scale";
  }
  const auto tiny_256s = [](Format format) {
    HostMatrix operand = Constant(format, 1, 1024, IsNvFp4(format) ? 4 : 256);
    for (int64_t i = 0; i < ScaleCount(operand); ++i) {
      SetScale(operand, i, IsNvFp4(format) ? 64 : 0x1p-75f);
    }
    if (IsNvFp4(format)) operand.global_scale = 0x1p-75f;
    return operand;
  };
  ASSERT_OK(ProductIs(0x1p-124f, stream(), {tiny_256s(a_format_)}, tiny_256s(b_format_)));
}

// A few rows' block scales have no float32 product with the weights', although their sums do. The
// rows beside them, in the same tile, must not notice.
TEST_F(HardCase, BlockScalesWhoseProductOverflowsInSomeRows) {
  constexpr FormatPair kPair = {Format::kFp8_1x128, Format::kFp8_128x128};
  SKIP_UNLESS_SERVED(kPair);
  constexpr int kBlocks = 9;
  HostMatrix weights = Constant(kPair.weights, 40, 128 * kBlocks, 0x1p-9f);
  for (int block = 0; block < kBlocks; ++block) SetScale(weights, block, 0x1p60f);
  HostMatrix a = Constant(kPair.activations, 70, 128 * kBlocks, 0x1p-9f);
  for (const int row : {3, 37, 69}) {
    for (int block = 0; block < kBlocks; ++block) SetScale(a, row * kBlocks + block, 0x1p70f);
  }
  ASSERT_OK(CheckProduct(stream(), {a}, {weights}, Tolerance::kExact));
}

TEST_P(HardPair, LongAccumulator) {
  if (IsFp4(a_format_) || IsFp4(b_format_)) GTEST_SKIP() << "FP4 cannot hold 256";
  HostMatrix a = Constant(a_format_, 1, 4096, 1);
  HostMatrix b = Constant(b_format_, 1, 4096, 1);
  SetCodeValue(a, 0, 0, 256);
  SetCodeValue(b, 0, 0, 256);
  ASSERT_OK_AND_ASSIGN(const HostMatrix got, CheckProduct(stream(), {a}, {b}, Tolerance::kAnyData));
  // Matrix cores may lose the ones that share 128 K with the 256, but no others.
  EXPECT_GE(reference::GetElement(got.view(), 0, 0), OnCpu() ? 69631 : 69400);
  EXPECT_LE(reference::GetElement(got.view(), 0, 0), 69631);
}

TEST_P(HardPair, BiasComesBeforeRounding) {
  const GemmJob job = {Constant(a_format_, 1, 257, 1), {}, Row(DType::kF32, {1}), DType::kBF16};
  ASSERT_OK(ProductIs(258, stream(), job, Constant(b_format_, 1, 257, 1)));
}

TEST_P(HardPair, StaleBuffers) {
  for (const auto& [rows, value] : {std::pair{10, 1.0f}, {2, 2.0f}, {10, 3.0f}}) {
    ASSERT_OK(ProductIs(16 * value, stream(), {Constant(a_format_, rows, 16, value)},
                        Constant(b_format_, 4, 16, 1)));
  }
}

TEST_P(HardPair, FusedShardsKeepTheirOwnScales) {
  if (!IsNvFp4(b_format_)) GTEST_SKIP() << "the weights have no global scale";
  std::vector<PackedWeights> shards(2);
  std::vector<GemmRun> runs(2);
  for (int i = 0; i < 2; ++i) {
    HostMatrix shard = Constant(b_format_, 1, 16, 1);
    shard.global_scale = i + 1;
    ASSERT_OK_AND_ASSIGN(shards[i], Pack(stream(), {shard}));
    ASSERT_OK_AND_ASSIGN(runs[i],
                         GemmRun::Stage(stream(), shards[i], {{Constant(a_format_, 1, 16, 1)}}));
  }
  EXPECT_OK(runs[0].Launch(stream()));
  EXPECT_OK(runs[1].Launch(stream(), runs.data()));
  ASSERT_OK(stream().Synchronize());
  for (int i = 0; i < 2; ++i) {
    ASSERT_OK_AND_ASSIGN(const auto got, runs[i].Fetch(stream()));
    EXPECT_EQ(reference::GetElement(got[0].view(), 0, 0), 16 * (i + 1));
  }
}

}  // namespace
}  // namespace qmm::conformance
