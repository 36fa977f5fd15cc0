// A decode step is answered while prefills hold up all that they can.
#include <future>
#include <vector>

#include "tests/client/gate.h"
#include "tests/client/testing.h"

namespace qmm::test {
namespace {

constexpr int kCols = 1024;

class HeldPrefillTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(client_->PutWeights(FilledWeights("w", 1, kCols, 1))); }

  void TearDown() override {
    gate_.Open();
    for (auto& prefill : prefills_) EXPECT_OK(prefill.get());
  }

  void StartPrefills(int count, Transport transport) {
    for (int i = 0; i < count; ++i) {
      prefills_.push_back(StartProduct(*client_, Product(Filled({128, kCols}, kHold), "w"),
                                       {.priority = Priority::kLow, .transport = transport}));
    }
    ASSERT_TRUE(gate_.IsReached());
  }

  absl::StatusOr<TensorResult> Decode(int64_t rows) {
    return client_->ScaledGemm(Product(Filled({rows, kCols}, 1), "w"),
                               {.priority = Priority::kHigh});
  }

  const Gate gate_;
  const std::unique_ptr<ServerProcess> server_ =
      gate_.StartServer({"--streams=2", "--max_stream_calls=2"});
  const std::unique_ptr<Client> client_ =
      Connect({.address = server_->address(), .connections = 1});
  std::vector<std::future<absl::StatusOr<TensorResult>>> prefills_;
};

TEST_F(HeldPrefillTest, DoesNotKeepARegionFromOpening) {
  StartPrefills(1, Transport::kUnary);
  ASSERT_OK_AND_ASSIGN(const TensorResult result, Decode(16));
  EXPECT_EQ(result.output.values.placement(), Placement::kShared);
  EXPECT_EQ(UniformValue(result).value(), kCols);
  EXPECT_OK(client_->Allocate(64 << 20, Placement::kShared));
}

// In shared memory, a prefill's message is as small as a decode step's.
TEST_F(HeldPrefillTest, DoesNotFillTheStreamOfAnotherPriority) {
  StartPrefills(4, Transport::kAuto);
  EXPECT_EQ(UniformValue(Decode(1)).value_or(0), kCols);
}

}  // namespace
}  // namespace qmm::test
