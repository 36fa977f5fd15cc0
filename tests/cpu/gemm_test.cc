// What only this back end promises or risks: the same bits across its tilings, and float32's
// accuracy on any data.
#include <algorithm>
#include <cmath>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiling.h"
#include "kernels/cpu/weights.h"
#include "kernels/reference/gemm.h"
#include "kernels/tools/conformance/data.h"
#include "tests/cpu/product.h"

namespace qmm::cpu {
namespace {

using conformance::AnyCodes;
using conformance::Constant;
using conformance::RandomOperand;
using conformance::ScaleCount;
using conformance::SetCodeValue;
using conformance::SetScale;

// Between them, every encoding of weights and every kind of activations.
constexpr FormatPair kPairs[] = {
    {Format::kFp8_1x128, Format::kFp8_128x128}, {Format::kDense, Format::kFp8Row},
    {Format::kMxFp8, Format::kMxFp8},           {Format::kMxFp4, Format::kMxFp4},
    {Format::kDense, Format::kNvFp4},           {Format::kNvFp4, Format::kNvFp4_16x16}};

bool StartsWith(const HostMatrix& whole, const HostMatrix& part) {
  return std::equal(part.values.begin(), part.values.end(), whole.values.begin());
}

class CpuGemm : public testing::TestWithParam<size_t> {
 protected:
  void ExpectWithinBounds(const HostMatrix& a, const HostMatrix& b) const {
    const HostMatrix output = Product(kernels_.name, 2, b).Of(a, a.rows);
    const std::vector<reference::Product> exact = reference::Gemm(a.view(), b.view());
    for (int64_t i = 0; i < std::ssize(exact); ++i) {
      ASSERT_NEAR(reference::GetElement(output.view(), i / b.rows, i % b.rows), exact[i].value,
                  exact[i].magnitude * reference::kCpuBounds.element)
          << Name(a.format) << " by " << Name(b.format) << ", element " << i;
    }
  }

  const Kernels& kernels_ = SupportedKernels()[GetParam()];
  conformance::Random random_{1, "cpu"};
};

TEST_P(CpuGemm, BitsAreTheSameAcrossEveryRowBoundaryAndThreadCount) {
  // Every tile height, packed and from a panel; rows shared among threads; rows too many for a
  // task.
  std::vector<int64_t> heights = {
      31, 32, 33, 47, 48, 49, 64, 65, 71, 72, 73, kMaxTaskRows, kMaxTaskRows + 1};
  for (int m = 1; m <= 3 * kMaxTileRows + 1; ++m) heights.push_back(m);
  for (const FormatPair pair : kPairs) {
    // Past one carry and one strip, and ragged.
    const HostMatrix a = RandomOperand(random_, pair.activations, kMaxTaskRows + 2, 1190);
    const HostMatrix b = RandomOperand(random_, pair.weights, 70, a.cols);
    const HostMatrix expected = Product(kernels_.name, 1, b).Of(a, a.rows);
    for (const int threads : {1, 2, 7}) {
      const Product product(kernels_.name, threads, b);
      for (const int64_t m : heights) {
        ASSERT_TRUE(StartsWith(expected, product.Of(a, m)))
            << Name(pair.weights) << ", M = " << m << ", " << threads << " threads";
      }
    }
  }
}

// Sums that round at every step, and products on both sides of float32's smallest normal value.
TEST_P(CpuGemm, ALoneRowHasItsBitsOnDataOfAnyRange) {
  for (const Format format : {Format::kFp8_128x128, Format::kMxFp4, Format::kNvFp4}) {
    const Product product(kernels_.name, 1, AnyCodes(random_, format, 500, 1190));
    for (const int exponent : {-84, 0, 60}) {
      const HostMatrix a = conformance::Tabulate(DType::kBF16, 20, 1190, [&](int64_t, int64_t) {
        return std::ldexp(static_cast<float>(random_.Between(-255, 255)),
                          exponent + random_.Between(-12, 0));
      });
      for (const int64_t m : {2, 20}) {
        EXPECT_TRUE(StartsWith(product.Of(a, m), product.Of(a, 1)))
            << Name(format) << " " << exponent;
      }
    }
  }
  HostMatrix b = AnyCodes(random_, Format::kMxFp8, 500, 96);
  for (int64_t i = 0; i < ScaleCount(b); ++i)
    SetScale(b, i, std::ldexp(1.0f, random_.Between(-64, -52)));
  const Product product(kernels_.name, 1, b);
  const HostMatrix a = RandomOperand(random_, Format::kMxFp8, 2, b.cols, 0x1p-72f);
  EXPECT_TRUE(StartsWith(product.Of(a, 2), product.Of(a, 1)));
}

// The AMX kernels scale a lone row's sums in place of its weights if its values are within a range,
// which is narrower the further the weights' scales are from one. These are on both sides of it.
TEST_P(CpuGemm, ALoneRowHasItsBitsUnderAnyMxFp4Scales) {
  constexpr std::pair<int, int> kExponents[] = {
      {-64, -62}, {-64, -58}, {-64, -55}, {-64, -54}, {-64, -49}, {-64, -48}, {64, 47}, {64, 48},
      {64, 49},   {64, 50},   {-30, -96}, {-30, -92}, {-30, -88}, {30, 83},   {30, 90}};
  for (const auto& [of_scales, of_row] : kExponents) {
    HostMatrix b = AnyCodes(random_, Format::kMxFp4, 200, 1190);
    for (int64_t i = 0; i < ScaleCount(b); ++i) {
      SetScale(b, i,
               std::ldexp(1.0f, of_scales + (of_scales < 0 ? 1 : -1) * random_.Between(0, 2)));
    }
    const Product product(kernels_.name, 1, b);
    const HostMatrix a = conformance::Tabulate(DType::kBF16, 2, b.cols, [&](int64_t, int64_t) {
      return std::ldexp(random_.Between(128, 255) / 128.0f, of_row);
    });
    EXPECT_TRUE(StartsWith(product.Of(a, 2), product.Of(a, 1))) << of_row;
  }
}

// The AMX kernels sum a lone row's block in integers if no weights could make it round. The
// greatest weights under values of one sign come nearest to that, and a small value decides.
TEST_P(CpuGemm, ALoneRowHasItsBitsWhereABlockBeginsToRound) {
  const auto is_small = [](int64_t col) { return col % 16 < 2; };
  for (const Format format : {Format::kMxFp4, Format::kNvFp4, Format::kNvFp4_16x16}) {
    HostMatrix b = AnyCodes(random_, format, 192, 1190);
    for (int64_t i = 0; i < ScaleCount(b) / 3 && IsNvFp4(format); ++i) SetScale(b, i, 15.0f);
    for (int64_t row = 0; row < 128; ++row) {
      for (int64_t col = 0; col < b.cols; ++col) {
        const float code = is_small(col) ? 0.5f * random_.Between(1, 3) : 6.0f;
        SetCodeValue(b, row, col, row % 2 == 0 ? code : -code);
      }
    }
    const Product product(kernels_.name, 1, b);
    for (int exponent = -16; exponent <= -2; ++exponent) {
      for (const auto& range :
           {std::pair(-255, 255), {128, 143}, {185, 200}, {208, 216}, {240, 255}}) {
        const HostMatrix a =
            conformance::Tabulate(DType::kBF16, 2, b.cols, [&](int64_t, int64_t k) {
              return is_small(k)
                         ? std::ldexp(static_cast<float>(random_.Between(128, 255)), exponent)
                         : static_cast<float>(random_.Between(range.first, range.second));
            });
        EXPECT_TRUE(StartsWith(product.Of(a, 2), product.Of(a, 1)))
            << Name(format) << " " << exponent << " " << range.first;
      }
    }
  }
}

// One value that dwarfs the rest of its block comes nearest to the limit of those integers.
TEST_P(CpuGemm, ALoneRowHasItsBitsWithOutliers) {
  for (const Format format : {Format::kMxFp4, Format::kNvFp4, Format::kNvFp4_16x16}) {
    const Product product(kernels_.name, 1, AnyCodes(random_, format, 70, 1190));
    for (const float outlier : {128.0f, 182.0f, 253.0f, 254.0f, 255.0f, -255.0f}) {
      for (const int exponent : {-80, 0, 70}) {
        const HostMatrix a = conformance::Tabulate(DType::kBF16, 2, 1190, [&](int64_t, int64_t k) {
          const float rest = std::ldexp(static_cast<float>(random_.Between(-3, 3)), -(k / 32 % 16));
          return std::ldexp(k % 16 == 5 ? outlier : rest, exponent);
        });
        EXPECT_TRUE(StartsWith(product.Of(a, 2), product.Of(a, 1)))
            << Name(format) << " " << outlier << " " << exponent;
      }
    }
  }
}

// A thread keeps the spans of the last lone row that it multiplied, up to a limit.
TEST_P(CpuGemm, ALoneRowOwesNothingToTheOneBefore) {
  for (const int64_t k : {96, 2880, 20000, 34000}) {
    const Product product(kernels_.name, 1, RandomOperand(random_, Format::kMxFp4, 130, k));
    HostMatrix a = RandomOperand(random_, Format::kDense, 2, k);
    for (const int64_t col : {int64_t{0}, int64_t{1}, k / 2, k - 1}) {
      for (const float value : {3.0f, -3.0f, 0x1p-30f, 0.0f}) {
        SetCodeValue(a, 0, col, value);
        EXPECT_TRUE(StartsWith(product.Of(a, 2), product.Of(a, 1))) << k << " " << col;
      }
    }
  }
}

TEST_P(CpuGemm, BitsAreTheSameWhetherOrNotATaskTakesSeveralStrips) {
  const KernelShape& shape = kernels_.gemm.shape;
  const HostMatrix a = RandomOperand(random_, Format::kDense, 96, 200);
  const HostMatrix b = RandomOperand(random_, Format::kMxFp4, 1500, a.cols);
  ASSERT_EQ(ChooseTiling(a.rows, b.rows, a.cols, shape, 3).strips, 1);
  ASSERT_GT(ChooseTiling(1, b.rows, a.cols, shape, 3).strips, 1);
  const Product product(kernels_.name, 3, b);
  const HostMatrix expected = product.Of(a, a.rows);
  for (int64_t m = 1; m < a.rows; ++m) ASSERT_TRUE(StartsWith(expected, product.Of(a, m))) << m;
}

TEST_P(CpuGemm, ARowHasTheSameBitsInAnyWave) {
  constexpr int64_t kK = 32768;
  HostMatrix a = RandomOperand(random_, Format::kDense, 3, kK);
  const Product product(kernels_.name, 2, RandomOperand(random_, Format::kNvFp4, 5, kK));
  HostMatrix expected = product.Of(a, a.rows);
  for (HostMatrix* matrix : {&a, &expected}) {
    for (const HostMatrix three = *matrix; matrix->rows <= RowsPerWave(kK); matrix->rows += 3) {
      matrix->values.insert(matrix->values.end(), three.values.begin(), three.values.end());
    }
  }
  EXPECT_TRUE(StartsWith(expected, product.Of(a, a.rows)));
}

// A running sum would drop every term, every block's sum or every chunk's after the first.
TEST_P(CpuGemm, ManySmallTermsAfterALargeOne) {
  for (const Format format : {Format::kFp8Row, Format::kMxFp4, Format::kNvFp4}) {
    const HostMatrix b = Constant(format, 1, 65536, 1.0f);
    ExpectWithinBounds(conformance::Tabulate(DType::kBF16, 12, b.cols,
                                             [](int64_t row, int64_t col) {
                                               return col == 0 ? std::ldexp(1.0f, 24 + row) : 1.0f;
                                             }),
                       b);
  }
}

// Each product is moderate, though neither operand is.
TEST_P(CpuGemm, BlockScalesAtOppositeEndsOfTheirRange) {
  for (const FormatPair pair :
       {FormatPair{Format::kMxFp8, Format::kMxFp8}, FormatPair{Format::kMxFp8, Format::kMxFp4},
        FormatPair{Format::kMxFp4, Format::kMxFp4},
        FormatPair{Format::kFp8_1x128, Format::kFp8_128x128}}) {
    for (const int exponent : {127, 120, 97, 96, 87, 80}) {
      HostMatrix a = AnyCodes(random_, pair.activations, 10, 512);
      HostMatrix b = AnyCodes(random_, pair.weights, 70, a.cols);
      for (int64_t i = 0; i < ScaleCount(a); ++i) {
        SetScale(a, i, std::ldexp(1.0f, i % 2 == 0 ? exponent : -exponent));
      }
      for (int64_t i = 0; i < ScaleCount(b); ++i) {
        SetScale(b, i, std::ldexp(1.0f, i % 2 == 0 ? -exponent : exponent));
      }
      SCOPED_TRACE(exponent);
      ExpectWithinBounds(a, b);
    }
  }
}

TEST_P(CpuGemm, DenseActivationsAtTheEndsOfTheirRange) {
  for (const Format format : {Format::kFp8Row, Format::kFp8_128x128, Format::kMxFp4}) {
    for (const int exponent : {-130, -120, -97, -94, 93, 97, 125}) {
      HostMatrix b = AnyCodes(random_, format, 17, 300);
      for (int64_t i = 0; i < ScaleCount(b); ++i) {
        SetScale(b, i, std::ldexp(1.0f, exponent < 0 ? 100 : -100));
      }
      const HostMatrix a = conformance::Tabulate(DType::kBF16, 3, b.cols, [&](int64_t, int64_t) {
        return std::ldexp(static_cast<float>(random_.Between(-7, 7)), exponent);
      });
      SCOPED_TRACE(exponent);
      ExpectWithinBounds(a, b);
    }
  }
}

// These values are too small even for BF16's subnormals.
TEST_P(CpuGemm, TheSmallestCodesUnderTheSmallestScale) {
  HostMatrix a = Constant(Format::kMxFp8, 1, 32, 0x1p-9f);
  HostMatrix b = Constant(Format::kMxFp8, 1, 32, 1.0f);
  SetScale(a, 0, 0x1p-127f);
  SetScale(b, 0, 0x1p127f);
  ExpectWithinBounds(a, b);
}

TEST_P(CpuGemm, AZeroBlockUnderTheLargestScalesAddsNothing) {
  HostMatrix a = Constant(Format::kMxFp8, 1, 64, 1.0f);
  HostMatrix b = a;
  for (int col = 0; col < 32; ++col) SetCodeValue(a, 0, col, 0.0f);
  SetScale(a, 0, 0x1p127f);
  SetScale(b, 0, 0x1p127f);
  ExpectWithinBounds(a, b);
}

// AMX has these scales multiplied into its weights, up to a limit past which vectors take over.
TEST_P(CpuGemm, EveryOneByteScaleOfWeights) {
  for (const Format format : {Format::kMxFp4, Format::kMxFp8}) {
    const HostMatrix a = conformance::Identity(Format::kMxFp8, 32);
    for (const int limit : {kAmxScaleExponents, kAmxScaleExponents + 1, 110}) {
      HostMatrix b = AnyCodes(random_, format, 2 * limit + 1, a.cols);
      for (int i = 0; i < b.rows; ++i) SetScale(b, i, std::ldexp(1.0f, i - limit));
      ExpectWithinBounds(a, b);
    }
  }
  for (const Format format : {Format::kNvFp4, Format::kNvFp4_16x16}) {
    HostMatrix b = AnyCodes(random_, format, 127 * BlockRows(format), 16);
    for (int code = 0; code < 127; ++code) b.scales[code] = code;
    b.scales[1] = 0x80;  // minus zero
    ExpectWithinBounds(conformance::Identity(Format::kNvFp4, 16), b);
  }
}

TEST_P(CpuGemm, OnlyAnExtremeScaleOverNonzeroCodesRulesOutAmx) {
  const auto uses_amx = [&](float code) {
    HostMatrix b = Constant(Format::kMxFp4, 70, 64, code);
    SetScale(b, 131, 0x1p-127f);
    const Product product(kernels_.name, 1, b);
    return static_cast<const PackedWeights&>(*product.weights).uses_amx();
  };
  EXPECT_EQ(uses_amx(0.0f), kernels_.name == "amx");
  EXPECT_FALSE(uses_amx(1.0f));
}

TEST_P(CpuGemm, SameActivationsAreNotQuantizedAgain) {
  HostMatrix a = RandomOperand(random_, Format::kDense, 3, 64);
  const Product product(kernels_.name, 1, RandomOperand(random_, Format::kNvFp4, 5, a.cols));
  const auto multiply = [&](bool same_activations) {
    HostMatrix output = HostMatrix::Dense(DType::kF32, a.rows, product.n);
    const GemmSegment segment = {a.view(), {Format::kNvFp4}, {}, output.view()};
    EXPECT_TRUE(
        product.stream->Gemm({product.weights.get(), {&segment, 1}, same_activations}).ok());
    return output.values;
  };
  const std::vector<uint8_t> first = multiply(false);
  std::ranges::fill(a.values, 0);
  EXPECT_EQ(multiply(true), first);
  EXPECT_NE(multiply(false), first);
}

TEST_P(CpuGemm, ARowOnTheSlowPathLeavesTheOthersAlone) {
  HostMatrix a = RandomOperand(random_, Format::kDense, 12, 300);
  const HostMatrix b = RandomOperand(random_, Format::kNvFp4, 70, a.cols);
  const Product product(kernels_.name, 2, b);
  const HostMatrix others = product.Of(a, a.rows - 1);
  SetCodeValue(a, a.rows - 1, 5, 0x1p-120f);
  EXPECT_TRUE(StartsWith(product.Of(a, a.rows), others));
  ExpectWithinBounds(a, b);
}

INSTANTIATE_TEST_SUITE_P(Simd, CpuGemm, testing::Range(size_t{0}, SupportedKernels().size()),
                         [](const auto& test) {
                           return std::string(SupportedKernels()[test.param].name);
                         });

}  // namespace
}  // namespace qmm::cpu
