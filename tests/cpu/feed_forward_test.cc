// What only this back end's FeedForward promises: bits that do not depend on how a call is cut up,
// and an activation as accurate as the scalar one.
#include "kernels/cpu/feed_forward.h"

#include <cmath>
#include <deque>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/formats/activation.h"
#include "kernels/tools/conformance/data.h"

namespace qmm::cpu {
namespace {

using conformance::HostMatrix;

class CpuFeedForward : public testing::TestWithParam<size_t> {
 protected:
  const Kernels& kernels_ = SupportedKernels()[GetParam()];
  conformance::Random random_{1, "cpu"};
};

TEST_P(CpuFeedForward, BitsAreTheSameForAnyWavesPassesAndThreads) {
  constexpr int64_t kTokens = 90, kTopK = 3, kCols = 136, kHiddenCols = 72;
  constexpr FormatPair kPair = {Format::kNvFp4, Format::kNvFp4};
  ThreadPool one_thread(1);
  WeightMemory memory;
  std::deque<PackedWeights> weights;
  const auto matrix = [&](int64_t n, int64_t k) {
    const HostMatrix b = conformance::RandomOperand(random_, kPair.weights, n, k, 0.02f);
    return ExpertMatrix{
        &weights.emplace_back(kernels_, one_thread, WeightsSource{b.view()}, memory),
        {kPair.activations}};
  };
  std::vector<Expert> experts(5);
  for (Expert& expert : experts) {
    expert = {matrix(kHiddenCols, kCols), matrix(kHiddenCols, kCols), matrix(kCols, kHiddenCols)};
  }
  const LayerSource layer = {{}, kCols, kHiddenCols, kCols, kPair, kPair, true, 0, experts};

  const HostMatrix input = conformance::Activations(random_, DType::kBF16, kTokens, kCols);
  const HostMatrix routing = conformance::Activations(random_, DType::kF32, kTokens, kTopK);
  std::vector<int32_t> ids(kTokens * kTopK);
  for (int32_t& id : ids) id = random_.OneIn(2) ? 2 : random_.Between(-1, 5);

  const auto run = [&](int threads, FeedForwardLimits limits) {
    ThreadPool pool(threads);
    Operands operands(kernels_);
    Multiplier multiplier(kernels_, pool.threads());
    HostMatrix output = HostMatrix::Dense(DType::kF32, kTokens, kCols);
    const FeedForwardSegment segment = {
        input.view(), {ids.data()}, 4, routing.view(), output.view()};
    FeedForwardRunner(kernels_, pool, operands, multiplier, limits).Run(layer, {&segment, 1});
    return output.values;
  };
  const std::vector<uint8_t> expected = run(1, {});
  ASSERT_NE(expected, std::vector<uint8_t>(expected.size()));
  for (const int64_t wave_bytes : {1, 20'000, 1'000'000}) {
    for (const int64_t pass_bytes : {1, 30'000, 1'000'000}) {
      EXPECT_TRUE(run(3, {wave_bytes, pass_bytes}) == expected) << wave_bytes << " " << pass_bytes;
    }
  }
}

TEST_P(CpuFeedForward, ActivationsAreWithinOneRoundingOfTheScalarOnes) {
  std::vector<float> products(1 << 16);
  for (size_t bits = 0; bits < products.size(); ++bits) products[bits] = DecodeBF16(bits);
  std::vector<uint16_t> hidden(products.size());
  for (const Activation activation : {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh,
                                      Activation::kRelu, Activation::kReluSquared}) {
    const FeedForwardFormula formula = {activation, GatePacking::kUngated};
    kernels_.layer.activate(formula, products.data(), std::ssize(products), hidden.data());
    for (size_t i = 0; i < products.size(); ++i) {
      const float wanted = DecodeBF16(EncodeBF16(HiddenValue(formula, 0, products[i])));
      const float got = DecodeBF16(hidden[i]);
      const bool right = IsFinite(wanted) ? std::abs(got - wanted) <= Abs(wanted) * 0x1p-7f + 5e-7f
                                          : !IsFinite(got);
      ASSERT_TRUE(right) << "activation " << static_cast<int>(activation) << " of " << products[i]
                         << " is " << got << ", not " << wanted;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Simd, CpuFeedForward, testing::Range(size_t{0}, SupportedKernels().size()),
                         [](const auto& test) {
                           return std::string(SupportedKernels()[test.param].name);
                         });

}  // namespace
}  // namespace qmm::cpu
