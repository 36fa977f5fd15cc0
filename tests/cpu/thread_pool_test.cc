#include "kernels/cpu/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <latch>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace qmm::cpu {
namespace {

// Ends only if every thread takes part. Returns their thread ids.
std::vector<pid_t> Gather(ThreadPool& pool) {
  std::vector<pid_t> ids(pool.threads());
  std::latch everyone(pool.threads());
  pool.ParallelFor(pool.threads(), [&](int64_t /*index*/, int thread) {
    ids[thread] = gettid();
    everyone.arrive_and_wait();
  });
  return ids;
}

bool IsAsleep(pid_t id) {
  std::string stat;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(id) + "/stat"), stat);
  return stat.find(") S ") != std::string::npos;
}

TEST(ThreadPool, VisitsEachIndexOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    EXPECT_EQ(pool.threads(), threads);
    for (int count = 0; count < 500; ++count) {
      for (const bool shares : {false, true}) {
        std::vector<int> visits(count);
        pool.ParallelFor(count, [&](int64_t index, int /*thread*/) { ++visits[index]; }, shares);
        ASSERT_EQ(std::ranges::count(visits, 1), count);
      }
    }
  }
}

TEST(ThreadPool, EachThreadStartsOnItsShare) {
  ThreadPool pool(3);
  std::vector<int64_t> firsts(3, -1);
  std::latch everyone(3);
  const auto body = [&](int64_t index, int thread) {
    if (firsts[thread] >= 0) return;
    firsts[thread] = index;
    everyone.arrive_and_wait();
  };
  pool.ParallelFor(10, body, /*shares=*/true);
  EXPECT_EQ(firsts, (std::vector<int64_t>{0, 3, 6}));
}

// The first loop ends only if a thread goes on to the second before then.
TEST(ThreadPool, NoBarrierSeparatesLoops) {
  ThreadPool pool(2);
  std::latch second_started(1);
  std::atomic<int> calls = 0;
  const auto first = [&](int64_t index, int /*thread*/) {
    if (index == 0) second_started.wait();
    ++calls;
  };
  const auto second = [&](int64_t /*index*/, int /*thread*/) { second_started.count_down(); };
  pool.ParallelFor({{5, first, /*shares=*/true}, {0, first}, {1, second}});
  EXPECT_EQ(calls, 5);
}

// This would hang if every thread could be in a loop while the one before had indices left.
TEST(ThreadPool, ABodyMayWaitForAllOfAnEarlierLoop) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int count = 1; count < 100; ++count) {
      std::latch first_done(count);
      std::atomic<int> calls = 0;
      const auto first = [&](int64_t /*index*/, int /*thread*/) { first_done.count_down(); };
      const auto second = [&](int64_t /*index*/, int /*thread*/) {
        first_done.wait();
        ++calls;
      };
      pool.ParallelFor({{count, first, count % 2 == 0}, {9, second, count % 3 == 0}});
      ASSERT_EQ(calls, 9);
    }
  }
}

// The loop ends only if the thread that is not held up does all the other indices.
TEST(ThreadPool, TheShareOfAThreadThatIsHeldUpGoesToTheOthers) {
  ThreadPool pool(2);
  std::vector<int> indices(2);
  std::latch others(9);
  const auto body = [&](int64_t index, int thread) {
    ++indices[thread];
    index == 0 ? others.wait() : others.count_down();
  };
  pool.ParallelFor(10, body, /*shares=*/true);
  EXPECT_EQ(indices[0] + indices[1], 10);
}

TEST(ThreadPool, AHelperTakesAShareFromItsEnd) {
  ThreadPool pool(2);
  std::vector<int64_t> taken[2];
  std::latch both(2);
  std::latch others(5);
  const auto body = [&](int64_t index, int thread) {
    if (taken[thread].empty()) both.arrive_and_wait();
    taken[thread].push_back(index);
    thread == 0 ? others.wait() : others.count_down();
  };
  pool.ParallelFor(6, body, /*shares=*/true);
  EXPECT_EQ(taken[1], (std::vector<int64_t>{3, 4, 5, 2, 1}));
}

// The second loop would hang if a thread could keep back what it did in the first.
TEST(ThreadPool, EachThreadLeavesALoopBeforeItStartsTheNext) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int count = 1; count < 100; ++count) {
      std::latch reported(count);
      std::vector<int> unreported(threads);
      const auto first = [&](int64_t /*index*/, int thread) { ++unreported[thread]; };
      const auto leave = [&](int thread) {
        if (unreported[thread] > 0) reported.count_down(std::exchange(unreported[thread], 0));
      };
      const auto second = [&](int64_t /*index*/, int /*thread*/) { reported.wait(); };
      pool.ParallelFor({{count, first, count % 2 == 0, leave}, {count % 9, second}});
      ASSERT_TRUE(reported.try_wait());
    }
  }
}

TEST(ThreadPool, EachThreadHasItsOwnNumberAndTheCallerHasZero) {
  ThreadPool pool(4);
  const std::vector<pid_t> ids = Gather(pool);
  EXPECT_EQ(ids[0], gettid());
  for (const pid_t id : ids) EXPECT_TRUE(id != 0 && std::ranges::count(ids, id) == 1);
}

TEST(ThreadPool, IdleWorkersSleepAndWakeAgain) {
  ThreadPool pool(3);
  const std::vector<pid_t> ids = Gather(pool);
  for (int round = 0; round < 20; ++round) {
    while (!IsAsleep(ids[1]) || !IsAsleep(ids[2])) std::this_thread::yield();
    EXPECT_EQ(Gather(pool), ids);
  }
}

TEST(ThreadPool, ALoopStartsAloneBesideAnotherAndThenGetsTheWorkers) {
  ThreadPool pool(2);
  std::latch held(2);
  std::latch release(1);
  std::jthread first([&] {
    pool.ParallelFor(2, [&](int64_t /*index*/, int /*thread*/) {
      held.count_down();
      release.wait();
    });
  });
  held.wait();
  std::vector<int> visits(7);
  pool.ParallelFor(7, [&](int64_t index, int thread) { visits[index] += 1 + thread; });
  EXPECT_EQ(visits, std::vector(7, 1));

  std::latch both(2);
  pool.ParallelFor(3, [&](int64_t index, int /*thread*/) {
    if (index > 0) return both.arrive_and_wait();
    release.count_down();
    first.join();
  });
}

TEST(ThreadPool, CallersShareIt) {
  constexpr int kCallers = 4;
  constexpr int kLoops = 300;
  ThreadPool pool(3);
  std::atomic<int> right = 0;
  std::vector<std::jthread> callers(kCallers);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int loop = 0; loop < kLoops; ++loop) {
        int64_t sums[3] = {};
        pool.ParallelFor(
            101, [&](int64_t index, int thread) { sums[thread] += index; },
            /*shares=*/loop % 2 == 0);
        right += sums[0] + sums[1] + sums[2] == 5050;
      }
    });
  }
  callers.clear();
  EXPECT_EQ(right, kCallers * kLoops);
}

}  // namespace
}  // namespace qmm::cpu
