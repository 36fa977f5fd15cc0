// A row has the same bits in every tile that a back end chooses for a layer-sized product.

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/tools/conformance/fixtures.h"

namespace qmm::conformance {
namespace {

// This period divides no tile's height, so each row meets every place in a tile.
constexpr int64_t kPeriod = 5;

// The first kPeriod rows of a dense matrix, over and over.
HostMatrix Repeated(const HostMatrix& dense, int64_t rows) {
  HostMatrix repeated = HostMatrix::Dense(dense.dtype, rows, dense.cols);
  const int64_t period = kPeriod * dense.view().row_bytes();
  for (int64_t at = 0; at < std::ssize(repeated.values); at += period) {
    std::copy_n(dense.values.begin(), std::min(period, std::ssize(repeated.values) - at),
                repeated.values.begin() + at);
  }
  return repeated;
}

class Tiles : public PairTest {
 protected:
  // The first height is held to the reference, and all of them to its bits.
  void ExpectSameBits(const PackedWeights& weights, const std::vector<int64_t>& heights) {
    const HostMatrix& b = weights.source.matrix;
    const HostMatrix a = Activations(random_, DType::kBF16, kPeriod, b.cols);
    const Placement place = {OnCpu() ? Memory::kHost : Memory::kDevice};
    GemmJob job = {.a = Repeated(a, heights.front()),
                   .quantize = {a_format_},
                   .bias = Activations(random_, DType::kF32, 1, b.rows),
                   .from = place,
                   .to = place};
    ASSERT_OK_AND_ASSIGN(const auto wide,
                         CheckGemm(stream(), weights, {job}, Tolerance::kRandomData));
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      const HostMatrix wanted = Tabulate(dtype, kPeriod, b.rows, [&](int64_t row, int64_t col) {
        return reference::GetElement(wide[0].view(), row, col);
      });
      job.output_dtype = dtype;
      for (const int64_t m : heights) {
        job.a = Repeated(a, m);
        ASSERT_OK(CheckGemmBits(stream(), weights, {job}, {Repeated(wanted, m)}));
      }
    }
  }
};
FOR_EVERY_PAIR(Tiles);

// On 132 multiprocessors these shapes reach every tile that the cuda back end chooses. Calls of up
// to 64 rows may have an order of sums of their own.
TEST_P(Tiles, AllGiveTheSameBits) {
  if (settings.size != Size::kLarge) GTEST_SKIP() << "only at --size=large";
  const std::pair<int64_t, std::vector<int64_t>> layers[] = {
      {1000, {65, 193, 257, 385, 833, 1025, 1537, 2049}},
      {4504, {65, 129, 193, 257, 513, 1537}},
      {7000, {65, 129, 257, 449, 513, 1537, 1793, 3585}},
      {12400, {65, 641}}};
  for (const auto& [n, heights] : layers) {
    ASSERT_OK_AND_ASSIGN(const auto weights, RandomWeights(n, 1100));
    ExpectSameBits(weights, {kPeriod, 16, 17, 64});
    ExpectSameBits(weights, heights);
  }
}

}  // namespace
}  // namespace qmm::conformance
