// What can happen while an upload is under way.
#include <future>
#include <vector>

#include "tests/client/gate.h"
#include "tests/client/testing.h"

namespace qmm::test {
namespace {

// An upload to two replicas, which the first has staged and the second is yet to.
class HalfStagedUploadTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(second_client_->PutWeights(FilledWeights("other", 4, 16, 1)));
    held_ = StartProduct(*second_client_, Product(Filled({256, 16}, kHold), "other"));
    ASSERT_TRUE(gate_.IsReached());
  }

  void TearDown() override {
    gate_.Open();
    EXPECT_OK(held_.get());
  }

  void StartUpload(bool replace, const CallOptions& options = {}) {
    PutWeightsRequest request = FilledWeights("w", 4, 16, 2);
    request.replace = replace;
    upload_ = std::async(std::launch::async, [this, request, options] {
      return client_->PutWeights(request, options).status();
    });
    ASSERT_TRUE(Eventually([&] { return second_->Metric("qmm_queue_depth") == 1; }));
  }

  static absl::StatusOr<float> Sum(Client& client) {
    return UniformValue(client.ScaledGemm(Product(Filled({1, 16}, 1), "w")));
  }

  const Gate gate_;
  std::unique_ptr<ServerProcess> first_ = StartServer({});
  const std::unique_ptr<ServerProcess> second_ = gate_.StartServer();
  const std::unique_ptr<Client> first_client_ = Connect({.address = first_->address()});
  const std::unique_ptr<Client> second_client_ = Connect({.address = second_->address()});
  std::vector<std::string> missed_;
  const std::unique_ptr<Client> client_ =
      Connect({.address = first_->address() + "," + second_->address(),
               .on_missed_replica = [this](const std::string& replica, const absl::Status&) {
                 missed_.push_back(replica);
               }});
  std::future<absl::StatusOr<TensorResult>> held_;
  std::future<absl::Status> upload_;
};

TEST_F(HalfStagedUploadTest, ReplacesNothingUntilAllHaveStagedIt) {
  ASSERT_OK(first_client_->PutWeights(FilledWeights("w", 4, 16, 1)));
  StartUpload(/*replace=*/true);
  EXPECT_EQ(Sum(*first_client_).value_or(0), 16);
  gate_.Open();
  ASSERT_OK(upload_.get());
  EXPECT_EQ(Sum(*Connect({.address = first_->address()})).value_or(0), 32);
  EXPECT_EQ(Sum(*second_client_).value_or(0), 32);
  EXPECT_TRUE(missed_.empty());
}

TEST_F(HalfStagedUploadTest, SucceedsWithoutAReplicaThatDiesBeforeTheCommit) {
  StartUpload(/*replace=*/true);
  const std::string dead = first_->address();
  first_.reset();
  gate_.Open();
  ASSERT_OK(upload_.get());
  EXPECT_EQ(Sum(*client_).value_or(0), 32);
  ASSERT_OK(client_->DeleteWeights("w"));
  ASSERT_EQ(missed_.size(), 2);
  for (const std::string& replica : missed_) EXPECT_TRUE(replica.ends_with(dead)) << replica;
}

TEST_F(HalfStagedUploadTest, MakesAnotherClientsUploadWaitItsTurn) {
  StartUpload(/*replace=*/false);
  const auto rival =
      Connect({.address = first_->address() + "," + second_->address(), .max_attempts = 100});
  auto later = std::async(std::launch::async, [&] {
    PutWeightsRequest request = FilledWeights("w", 4, 16, 3);
    request.replace = true;
    return rival->PutWeights(request).status();
  });
  EXPECT_TRUE(Eventually([&] { return first_->Metric(R"(qmm_shed_total{reason="name"})") > 0; }));
  gate_.Open();
  EXPECT_OK(upload_.get());
  EXPECT_OK(later.get());
  EXPECT_EQ(Sum(*first_client_).value_or(0), 48);
  EXPECT_EQ(Sum(*second_client_).value_or(0), 48);
}

TEST_F(HalfStagedUploadTest, ShedsACallThatHasToRestoreTheName) {
  const auto owner = Connect({.address = first_->address(), .max_attempts = 3});
  ASSERT_OK(owner->PutWeights(FilledWeights("w", 4, 16, 1)));
  const std::string listen = "--listen=" + first_->address();
  first_.reset();
  first_ = StartServer({listen});
  StartUpload(/*replace=*/true);
  const absl::Status shed = Sum(*owner).status();
  EXPECT_TRUE(absl::IsResourceExhausted(shed)) << shed;
  EXPECT_EQ(first_->Metric(R"(qmm_shed_total{reason="name"})"), 3);
  gate_.Open();
  EXPECT_OK(upload_.get());
}

TEST_F(HalfStagedUploadTest, KeepsNoOtherChangeWaitingPastItsDeadline) {
  StartUpload(/*replace=*/true, {.timeout = absl::InfiniteDuration()});
  const CallOptions brief = {.timeout = absl::Milliseconds(50)};
  EXPECT_TRUE(absl::IsDeadlineExceeded(client_->DeleteWeights("w", brief)));
  EXPECT_TRUE(
      absl::IsDeadlineExceeded(client_->PutWeights(FilledWeights("w", 4, 16, 3), brief).status()));
  gate_.Open();
  EXPECT_OK(upload_.get());
}

TEST_F(HalfStagedUploadTest, ChangesNothingIfItsTimeRunsOut) {
  ASSERT_OK(first_client_->PutWeights(FilledWeights("w", 4, 16, 1)));
  const auto upload =
      client_->PutWeights(FilledWeights("w", 4, 16, 2), {.timeout = absl::Seconds(1)});
  EXPECT_TRUE(absl::IsDeadlineExceeded(upload.status()));
  gate_.Open();
  EXPECT_TRUE(Eventually([&] { return second_->Metric("qmm_upload_bytes") == 0; }));
  EXPECT_TRUE(Eventually([&] { return first_->Metric("qmm_upload_bytes") == 0; }));
  EXPECT_EQ(Sum(*Connect({.address = first_->address()})).value_or(0), 16);
  EXPECT_TRUE(absl::IsNotFound(Sum(*second_client_).status()));
}

TEST(RestoreTest, DoesNotUndoAnUploadThatOvertakesIt) {
  const Gate gate;
  auto server = gate.StartServer({"--streams=3"});
  const auto owner = Connect({.address = server->address()});
  const auto rival = Connect({.address = server->address(), .restore_weights = false});
  gate.Open();
  ASSERT_OK(owner->PutWeights(FilledWeights("w", kHoldRows, 16, 2)));
  gate.Close();
  const std::string listen = "--listen=" + server->address();
  server.reset();
  server = gate.StartServer({"--streams=3", listen});

  auto restoring = StartProduct(*owner, Product(Filled({1, 16}, 1), "w"));
  ASSERT_TRUE(gate.IsReached());
  EXPECT_OK(rival->PutWeights(FilledWeights("w", 4, 16, 3)));
  gate.Open();
  EXPECT_TRUE(absl::IsNotFound(restoring.get().status()));
  EXPECT_EQ(UniformValue(rival->ScaledGemm(Product(Filled({1, 16}, 1), "w"))).value_or(0), 48);
}

TEST(RestoreTest, NamesAChangedExpertAfterAFewQuestions) {
  const auto server = StartServer();
  const auto owner = Connect({.address = server->address()});
  const FeedForwardLayer layer = {.up = "up{}", .down = "down{}", .expert_count = 20};
  for (uint32_t expert = 0; expert < layer.expert_count; ++expert) {
    for (const std::string stem : {"up", "down"})
      ASSERT_OK(owner->PutWeights(FilledWeights(stem + std::to_string(expert), 16, 16, 1)));
  }
  ASSERT_OK(
      Connect({.address = server->address()})->PutWeights(FilledWeights("down19", 16, 16, 2)));

  const std::string questions = R"(qmm_requests_total{code="OK",rpc="ListWeights"})";
  const double before = server->Metric(questions);
  const ExpertIds ids = {ExpertIds::Type::kI32, {1, 1}, Bytes::Adopt(std::vector{0})};
  const absl::Status status =
      owner->FeedForward({Filled({1, 16}, 1), layer, ids, Filled({1, 1}, 1)}).status();
  EXPECT_TRUE(absl::IsFailedPrecondition(status)) << status;
  EXPECT_NE(status.message().find(R"("down19" is missing or)"), std::string::npos) << status;
  EXPECT_EQ(server->Metric(questions) - before, 3);
}

TEST(MissedReplicaTest, TheCallbackMayUseTheClient) {
  const auto server = StartServer();
  auto stopped = StartServer();
  std::unique_ptr<Client> client;
  std::vector<absl::StatusOr<float>> sums;
  const auto multiply = [&](const std::string&, const absl::Status&) {
    sums.push_back(UniformValue(client->ScaledGemm(Product(Filled({1, 16}, 1), "w"))));
  };
  client = Connect(
      {.address = server->address() + "," + stopped->address(), .on_missed_replica = multiply});
  ASSERT_OK(client->PutWeights(FilledWeights("w", 4, 16, 1)));
  stopped.reset();
  ASSERT_OK(client->PutWeights(FilledWeights("w", 4, 16, 2)));
  ASSERT_OK(client->DeleteWeights("w"));
  ASSERT_EQ(sums.size(), 2);
  EXPECT_EQ(sums[0].value_or(0), 32);
  EXPECT_TRUE(absl::IsNotFound(sums[1].status())) << sums[1].status();
}

TEST(ReplacementTest, CallsThatRacedWithItAreSentAgainWithoutAskingTheServer) {
  const Gate gate;
  const auto server = gate.StartServer({"--max_stream_calls=1"});
  const auto client =
      Connect({.address = server->address(), .transport = Transport::kStream, .connections = 1});
  ASSERT_OK(client->PutWeights(FilledWeights("w", 4, 16, 1)));
  auto held = StartProduct(*client, Product(Filled({1, 16}, kHold), "w"));
  ASSERT_TRUE(gate.IsReached());
  std::vector<std::future<absl::StatusOr<TensorResult>>> unread(20);
  for (auto& call : unread) call = StartProduct(*client, Product(Filled({1, 16}, 1), "w"));
  ASSERT_OK(client->PutWeights(FilledWeights("w", 4, 16, 2)));
  gate.Open();
  EXPECT_OK(held.get());
  for (auto& call : unread) EXPECT_EQ(UniformValue(call.get()).value_or(0), 32);
  EXPECT_EQ(server->Metric(R"(qmm_requests_total{code="FAILED_PRECONDITION",rpc="ScaledGemm"})"),
            20);
  EXPECT_EQ(server->Metric(R"(qmm_requests_total{code="OK",rpc="ListWeights"})"),
            2);  // the uploads'
}

}  // namespace
}  // namespace qmm::test
