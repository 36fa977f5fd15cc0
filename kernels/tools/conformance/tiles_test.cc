// A row has the same bits in every tile that a back end chooses for a layer-sized product.

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "kernels/tools/conformance/fixtures.h"
#include "kernels/tools/conformance/tile_shapes.h"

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
  void ExpectSameBits(const PackedWeights& weights, std::span<const int64_t> heights,
                      const std::optional<HostMatrix>& bias) {
    const HostMatrix& b = weights.source.matrix;
    const HostMatrix a = Activations(random_, DType::kBF16, kPeriod, b.cols);
    const Placement place = {OnCpu() ? Memory::kHost : Memory::kDevice};
    GemmJob job = {.a = Repeated(a, heights.front()),
                   .quantize = {a_format_},
                   .bias = bias,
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

TEST_P(Tiles, AllGiveTheSameBits) {
  if (settings.size != Size::kLarge) GTEST_SKIP() << "only at --size=large";
  for (const auto& [n, heights] : TileShapes()) {
    ASSERT_OK_AND_ASSIGN(const auto weights, RandomWeights(n, kTileShapesK));
    const HostMatrix bias = Activations(random_, DType::kF32, 1, n);
    ExpectSameBits(weights, kDecodeHeights, bias);
    ExpectSameBits(weights, heights, bias);
  }
}

// A kernel must notice such a block wherever it lies in a tile. There is no bias to hide it.
TEST_P(Tiles, AllGiveTheSameBitsWhereTwoBlockScalesUnderflowTogether) {
  if (settings.size != Size::kLarge || a_format_ != Format::kFp8_1x128) {
    GTEST_SKIP() << "only at --size=large, and with float32 block scales on both sides";
  }
  for (const auto& [n, heights] : TileShapes()) {
    HostMatrix b = RandomOperand(random_, b_format_, n, kTileShapesK);
    for (int64_t i = 0; i < ScaleCount(b); ++i) {
      if (i / ScaleCols(b_format_, b.cols) % 3 == 0) SetScale(b, i, 0x1.357bdp-126f);
    }
    ASSERT_OK_AND_ASSIGN(const auto weights, Pack(stream(), {std::move(b)}));
    ExpectSameBits(weights, kDecodeHeights, std::nullopt);
    ExpectSameBits(weights, heights, std::nullopt);
  }
}

}  // namespace
}  // namespace qmm::conformance
