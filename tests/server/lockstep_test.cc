// Callers coming into step, in simulated time. Most tests compare a load with and without holds.
#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "server/engine/walks.h"
#include "tests/server/simulation.h"

namespace qmm::server {
namespace {

using namespace std::chrono_literals;

// Callers like `like`, spread evenly over its weights.
std::vector<Caller> Spread(int count, const Caller& like) {
  std::vector<Caller> callers(count, like);
  for (int i = 0; i < count; ++i) callers[i].start = i * like.weights / count;
  return callers;
}

std::vector<Caller> With(std::vector<Caller> callers, const std::vector<Caller>& more) {
  callers.insert(callers.end(), more.begin(), more.end());
  return callers;
}

Scenario OnGpu(std::vector<Caller> callers) {
  return {.policy = {.streams = 4},
          .callers = std::move(callers),
          .one_row = 30us,
          .further_row = 0.02,
          .warm_up = 100ms,
          .length = 150ms};
}

Outcome WithoutHolds(Scenario scenario) {
  scenario.policy.max_hold = {};
  return Simulate(scenario);
}

TEST(Lockstep, FourWalkersShareEveryLaunch) {
  for (const auto& [weights, think] : {std::pair{24, 20us}, {72, 300us}, {300, 100us}}) {
    for (const bool polled : {false, true}) {
      SCOPED_TRACE(testing::Message() << weights << " weights, polled " << polled);
      Scenario scenario{
          .callers = Spread(4, {.weights = weights, .think = think, .between_tokens = 2ms}),
          .polled = polled};
      const Outcome in_step = Simulate(scenario);
      scenario.policy.batching = false;
      const Outcome apart = Simulate(scenario);
      EXPECT_GT(in_step.mean_batch(), 3.9);
      EXPECT_GT(in_step.all.answered, 1.5 * apart.all.answered);
      EXPECT_EQ(apart.mean_batch(), 1);
      EXPECT_EQ(apart.all.held, 0);
    }
  }
}

TEST(Lockstep, TwoWalkersOrManyComeIntoStep) {
  for (const auto& [count, think] : {std::pair{2, 100us}, {16, 1000us}}) {
    const Scenario scenario{.callers = Spread(count, {.think = think, .between_tokens = 3ms})};
    const Outcome outcome = Simulate(scenario);
    EXPECT_GT(outcome.mean_batch(), 0.95 * count);
    EXPECT_GT(outcome.all.answered, 1.3 * WithoutHolds(scenario).all.answered) << count;
  }
}

TEST(Lockstep, WalkersMayDifferInTheirRows) {
  const Scenario scenario{.callers = With(Spread(2, {}), {{.start = 9, .rows = 30}})};
  EXPECT_GT(Simulate(scenario).mean_batch(), 2.9);
}

TEST(Lockstep, WalkersWhoStallCatchUpAgain) {
  const Scenario scenario{.callers = Spread(4, {.stall = 2ms})};
  const Outcome outcome = Simulate(scenario);
  EXPECT_GT(outcome.mean_batch(), 2.5);
  EXPECT_GT(outcome.all.answered, 1.5 * WithoutHolds(scenario).all.answered);
}

TEST(Lockstep, EachModelsWalkersComeIntoStep) {
  const Scenario scenario{
      .callers = With(With(Spread(3, {}), Spread(3, {.first_weights = 100, .weights = 30})),
                      {{.first_weights = 200}})};
  const Outcome outcome = Simulate(scenario);
  const Outcome before = WithoutHolds(scenario);
  EXPECT_GT(outcome.mean_batch(), 2.3);  // Seven callers make three batches.
  for (size_t i = 0; i < scenario.callers.size(); ++i) {
    EXPECT_GT(outcome.callers[i].answered, 1.5 * before.callers[i].answered) << i;
  }
}

TEST(Lockstep, WalkersComeAndGo) {
  const Outcome outcome = Simulate({.callers = {{.leaves = 700ms},
                                                {.start = 20},
                                                {.start = 50},
                                                {.joins = 900ms},
                                                {.start = 7, .joins = 500ms, .leaves = 1800ms}}});
  EXPECT_GT(outcome.mean_batch(), 2.99);
  EXPECT_LT(outcome.all.longest_wait, 20us);  // Nobody still waits for those who left.
}

TEST(Lockstep, ALoneCallerIsNeverHeld) {
  for (const Caller& caller : {Caller{}, Caller{.weights = 1}, Caller{.weights = 6, .random = true},
                               Caller{.think = 2ms, .between_tokens = 30ms}}) {
    EXPECT_EQ(Simulate({.callers = {caller}, .warm_up = {}}).all.longest_wait, 0ns);
  }
}

TEST(Lockstep, TheLastCallerWaitsOnceForThoseWhoLeft) {
  const Outcome outcome =
      Simulate({.callers = With({{.start = 5}}, Spread(3, {.leaves = 1s})), .warm_up = 1001ms});
  EXPECT_LE(outcome.all.held, 1);
  EXPECT_LT(outcome.all.longest_wait, 2ms);
}

TEST(Lockstep, WalkersOfDifferentModelsAreNotHeld) {
  const Scenario scenario{.callers = {{}, {.first_weights = 100, .weights = 30}}, .warm_up = {}};
  const Outcome outcome = Simulate(scenario);
  EXPECT_EQ(outcome.all.held, 0);
  EXPECT_EQ(outcome.all.total_latency, WithoutHolds(scenario).all.total_latency);
}

// A leader would have to wait for several times each bound before its follower caught up.
TEST(Lockstep, HoldsKeepToTheirBounds) {
  struct Case {
    BatchPolicy policy;
    Duration timeout;
    Duration bound;
  };
  for (const auto& [policy, timeout, bound] :
       {Case{{.max_hold = 3ms}, 1h, 3ms}, Case{{.max_wait = 32ms}, 1h, 4ms}, Case{{}, 40ms, 5ms}}) {
    const Outcome outcome = Simulate({.policy = policy,
                                      .callers = Spread(4, {.weights = 300, .timeout = timeout}),
                                      .warm_up = {}});
    // Three calls may come before its turn, and another may be running when its hold ends.
    EXPECT_LT(outcome.all.longest_wait, bound + 4 * 630us);
    EXPECT_GE(outcome.all.longest_wait, bound);
    EXPECT_EQ(outcome.all.dropped, 0);
    EXPECT_GT(outcome.mean_batch(), 2.5);
  }
}

TEST(Lockstep, PrioritiesAreKept) {
  // There are always some of these waiting, to take any turn that a walker gave up.
  const Caller low{.first_weights = 100,
                   .random = true,
                   .in_flight = 0,
                   .think = 1ms,
                   .priority = Priority::kLow};
  for (const auto& callers :
       {Spread(4, {.priority = Priority::kHigh}), With(Spread(4, {}), {low})}) {
    const Scenario scenario{.callers = callers};
    EXPECT_EQ(Simulate(scenario).all.total_latency, WithoutHolds(scenario).all.total_latency);
  }
}

TEST(Lockstep, CallsThatWalkNothingAreLeftAlone) {
  for (const int weights : {1, 2, 3, 8, 50}) {
    const Caller closed{.weights = weights, .random = true, .think = 100us};
    Caller open = closed;
    open.in_flight = 0;
    std::vector<std::vector<Caller>> loads = {{open}};
    // With only one lane to choose from, these would be its regulars.
    if (weights > 1) loads.push_back(Spread(4, closed));
    for (const auto& callers : loads) {
      const Scenario scenario{.callers = callers, .warm_up = {}, .length = 500ms};
      EXPECT_EQ(Simulate(scenario).all.total_latency, WithoutHolds(scenario).all.total_latency)
          << weights;
    }
  }
}

TEST(Lockstep, OtherTrafficGainsAsWalkersComeIntoStep) {
  const Caller open{.first_weights = 100, .random = true, .in_flight = 0, .think = 2ms};
  Caller one = open;
  one.weights = 1;
  Caller same = open;
  same.first_weights = 0;
  for (const Caller& other : {open, one, same, Caller{.rows = 512}}) {
    const Scenario scenario{.callers = With(Spread(4, {.think = 100us}), {other})};
    const Outcome outcome = Simulate(scenario);
    const Outcome before = WithoutHolds(scenario);
    EXPECT_GT(outcome.callers[0].answered, 1.5 * before.callers[0].answered);
    // The prefill has a stream to itself, and only the noise in its times differs.
    EXPECT_LT(outcome.callers[4].mean_latency(), 1.03 * before.callers[4].mean_latency());
  }
}

TEST(Lockstep, HoldsThatCannotPayCostLittle) {
  for (const Scenario& scenario : {
           Scenario{.callers = {{.weights = 25, .in_flight = 3}}},  // It looks like three walkers.
           Scenario{.callers = {{.in_flight = 8, .think = 300us}}},
           Scenario{.callers = Spread(4, {.think = 200us}), .further_row = 1},
       }) {
    EXPECT_GT(Simulate(scenario).all.answered, 0.97 * WithoutHolds(scenario).all.answered);
  }
}

TEST(Lockstep, AGpuHoldsCallsOnlyWhenItIsBusy) {
  const Caller hot{.first_weights = 100, .weights = 1, .in_flight = 0, .think = 20us};
  for (const Scenario& scenario :
       {OnGpu(Spread(4, {.think = 100us})), OnGpu(With(Spread(4, {.think = 200us}), {hot}))}) {
    EXPECT_EQ(Simulate(scenario).all.total_latency, WithoutHolds(scenario).all.total_latency);
  }
  const Scenario busy = OnGpu(Spread(8, {}));
  EXPECT_GT(Simulate(busy).all.answered, 1.3 * WithoutHolds(busy).all.answered);
}

// Callers of one slow layer, who are back within a small part of a call's time.
Scenario Regulars(std::vector<Caller> callers) {
  return {.callers = std::move(callers), .one_row = 4ms};
}
constexpr Caller kRegular = {.weights = 1, .think = 200us};

TEST(Regulars, ShareEveryLaunch) {
  for (const int count : {2, 3, 4, 16}) {
    for (const bool polled : {false, true}) {
      SCOPED_TRACE(testing::Message() << count << " callers, polled " << polled);
      Scenario scenario = Regulars(Spread(count, kRegular));
      scenario.polled = polled;
      const Outcome outcome = Simulate(scenario);
      EXPECT_GT(outcome.mean_batch(), 0.99 * count);
      EXPECT_GT(outcome.all.answered, 1.25 * WithoutHolds(scenario).all.answered);
    }
  }
}

TEST(Regulars, ComeAndGo) {
  Caller leaver = kRegular;
  leaver.leaves = 1500ms;
  Caller joiner = kRegular;
  joiner.joins = 700ms;
  const Outcome outcome = Simulate(Regulars({kRegular, kRegular, leaver, leaver, joiner}));
  EXPECT_GT(outcome.mean_batch(), 2.99);
  EXPECT_LT(outcome.all.longest_wait, kRegular.think);  // Nobody still waits for those who left.
}

TEST(Regulars, AreGatheredSoonAfterALoneCaller) {
  Caller joiner = kRegular;
  joiner.joins = 12s;
  Scenario scenario =
      Regulars(With({{.weights = 1, .think = 3ms, .leaves = 12s}}, Spread(4, joiner)));
  scenario.warm_up = 12500ms;
  scenario.length = 13s;
  EXPECT_GT(Simulate(scenario).mean_batch(), 3.9);
}

// The slow caller can be gathered while it is queued, but is then too late for the next batch.
TEST(Regulars, ACallerWhoAlwaysJustMissesIsLeftAlone) {
  for (const int64_t rows : {1, 32}) {
    for (const Duration think : {1500us, 3000us, 5000us}) {
      Scenario scenario =
          Regulars({{.weights = 1, .think = think}, {.weights = 1, .think = 50us, .rows = rows}});
      scenario.length = 20s;
      const Outcome outcome = Simulate(scenario);
      const Outcome before = WithoutHolds(scenario);
      for (const int i : {0, 1}) {
        EXPECT_GT(outcome.callers[i].answered, 0.95 * before.callers[i].answered)
            << rows << " rows, " << think.count() << " ns";
      }
    }
  }
}

TEST(Regulars, AreNotWaitedForWhereThatCannotPay) {
  Scenario linear = Regulars(Spread(4, kRegular));
  linear.further_row = 1;
  Scenario pair = linear;
  pair.callers.resize(2);
  const Scenario borderline = {.callers = Spread(4, {.weights = 1, .think = 100us})};
  for (const Scenario& scenario :
       {linear, pair, borderline, Regulars(Spread(4, {.weights = 1, .think = 3ms})),
        OnGpu(Spread(32, {.weights = 1, .think = 100us})),
        OnGpu(Spread(8, {.weights = 1, .think = 5us}))}) {
    EXPECT_GT(Simulate(scenario).all.answered, 0.98 * WithoutHolds(scenario).all.answered);
  }
}

TEST(Walks, RemembersAWalkAmongManyOtherKeys) {
  constexpr StopId kWalk = 24;
  Walks walks;
  TimePoint now = TimePoint() + 1h;
  const auto call = [&](StopId id) {
    walks.Arrive(id, now += 20us);
    walks.Start(id, now);
    walks.Vacate(id);
    walks.Finish(id, 1, 100us, now += 100us);
  };
  for (StopId i = 0; i < 50'000; ++i) {
    call(1 + i % kWalk);
    call(1000 + i);
    ASSERT_LE(walks.size(), Walks::kMaxStops);
    ASSERT_FALSE(walks.OnWalk(1000 + i));
    ASSERT_TRUE(i < 10 * kWalk || walks.OnWalk(1 + i % kWalk)) << i;
  }
}

}  // namespace
}  // namespace qmm::server
