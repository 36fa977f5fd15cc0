// Small kernels that each break one rule, and their counterparts that keep it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "tests/hip/device_vector.h"
#include "tests/hip/sim/device.h"

namespace qmm::gpu::device {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// Empty if two waves run the kernel cleanly, in both orders.
std::string FaultOf(absl::FunctionRef<void()> kernel) {
  return std::string(sim::Run(2, 2 * kWaveSize, kernel).status().message());
}

TEST(SimulatorTest, ShufflesAndBarriersCarryValuesBetweenThreads) {
  std::vector<uint32_t> totals(2 * kWaveSize);
  const auto sum_thread_indices = [&] {
    QMM_SHARED uint32_t wave_sums[2];
    uint32_t sum = ThreadIndex() + BlockIndex();
    for (int distance = 1; distance < kWaveSize; distance *= 2) sum += ShuffleXor(sum, distance);
    wave_sums[WaveIndex()] = sum;
    BlockBarrier();
    totals[ThreadIndex()] = wave_sums[0] + wave_sums[1];
  };
  ASSERT_EQ(FaultOf(sum_thread_indices), "");
  EXPECT_THAT(totals, testing::Each(128 * 129 / 2));
}

TEST(SimulatorTest, CountsLoadsAndWavesThatMultiplyNothing) {
  const test::DeviceVector<uint32_t> word(std::vector<uint32_t>{7});
  const sim::Report report = sim::Run(3, 2 * kWaveSize, [&] { Load(word.data()); }).value();
  EXPECT_EQ(report.lane_loads, 3 * 2 * kWaveSize);
  EXPECT_EQ(report.idle_waves, 3 * 2);
}

TEST(SimulatorTest, ReportsLanesThatSkipABarrierOrShuffle) {
  EXPECT_THAT(FaultOf([] {
                if (LaneIndex() < 40) BlockBarrier();
              }),
              HasSubstr("lane 40 has returned but lane 0 is at the barrier at simulator_test.cc:"));
  EXPECT_THAT(FaultOf([] {
                if (LaneIndex() > 0) ShuffleXor(0, 1);
              }),
              HasSubstr("divergence: lane 1"));
}

TEST(SimulatorTest, ReportsWavesThatPassUnequalBarriers) {
  EXPECT_THAT(FaultOf([] {
                if (WaveIndex() == 0) WaveBarrier();
              }),
              HasSubstr("wave 1 has returned"));
}

TEST(SimulatorTest, OnlyBareBarriersMayMeetAtDifferentCalls) {
  const auto bare = [] {
    if (WaveIndex() == 0) WaveBarrier();
    if (WaveIndex() == 1) WaveBarrier();
  };
  const auto fenced = [] {
    if (WaveIndex() == 0) BlockBarrier();
    if (WaveIndex() == 1) BlockBarrier();
  };
  EXPECT_EQ(FaultOf(bare), "");
  EXPECT_THAT(FaultOf(fenced), HasSubstr("divergence: wave 1"));
}

TEST(SimulatorTest, ReportsStrayAccessesToMemory) {
  const test::DeviceVector<uint32_t> memory(2 * kWaveSize);
  uint32_t* words = memory.data();
  EXPECT_EQ(FaultOf([&] { Store(words + ThreadIndex(), Load(words)); }), "");
  EXPECT_THAT(FaultOf([&] { Store(words + ThreadIndex() + 1, 0u); }),
              AllOf(HasSubstr("thread 127"), HasSubstr("out of bounds")));
  EXPECT_THAT(FaultOf([&] { Load(words - 1); }), HasSubstr("out of bounds"));
  EXPECT_THAT(FaultOf([&] { Load(reinterpret_cast<U32x4*>(words + 1)); }), HasSubstr("misaligned"));
}

class LdsTest : public testing::Test {
 protected:
  using Slots = U32x4[8][kWaveSize];

  void Fill(void* to, uint32_t lane_offset, uint32_t wave_offset) {
    BufferLoadToLds<16>(to, MakeBuffer(source_.data()), lane_offset + 16 * LaneIndex(),
                        wave_offset);
  }
  void Fill(int slot) { Fill(SharedMemory<Slots>()[slot], 0, 0); }
  static void Read(int slot) { ReadLds(&SharedMemory<Slots>()[slot][LaneIndex()]); }

  // Each wave fills a slot, reads the other's, and refills its own.
  std::string FaultOfExchange(bool wait_for_load, bool first_barrier, bool wait_for_read,
                              bool second_barrier) {
    return FaultOf([&] {
      Fill(WaveIndex());
      if (wait_for_load) WaitForLoads<0>();
      if (first_barrier) WaveBarrier();
      Read(1 - WaveIndex());
      if (wait_for_read) WaitForLdsReads<0>();
      if (second_barrier) WaveBarrier();
      Fill(WaveIndex());
      WaitForLoads<0>();
    });
  }

  // Of one read in which lane l takes chunk l * stride.
  int64_t ConflictsOf(int stride) {
    return sim::Run(1, kWaveSize,
                    [&] {
                      for (int slot = 0; slot < 8; ++slot) Fill(slot);
                      WaitForLoads<0>();
                      const int chunk = LaneIndex() * stride;
                      ReadLds(&SharedMemory<Slots>()[chunk / kWaveSize][chunk % kWaveSize]);
                    })
        .value()
        .bank_conflicts;
  }

  const test::DeviceVector<uint32_t> source_{4 * kWaveSize};
};

TEST_F(LdsTest, AnExchangeNeedsBothWaitsAndBothBarriers) {
  EXPECT_EQ(FaultOfExchange(true, true, true, true), "");
  EXPECT_THAT(FaultOfExchange(false, true, true, true),
              HasSubstr("a load by wave 1 may be in flight: no wait covers it"));
  EXPECT_THAT(FaultOfExchange(true, false, true, true), HasSubstr("LDS race: reads"));
  EXPECT_THAT(FaultOfExchange(true, true, false, true),
              HasSubstr("a read by wave 1 may be in flight: no wait covers it"));
  EXPECT_THAT(FaultOfExchange(true, true, true, false), HasSubstr("no barrier follows its wait"));
}

TEST_F(LdsTest, ACountedWaitCoversOnlyTheOlderLoads) {
  const auto fault_of_reading = [&](int which) {
    return FaultOf([&] {
      for (int i = 0; i < 3; ++i) Fill(3 * WaveIndex() + i);
      WaitForLoads<2>();
      Read(3 * WaveIndex() + which);
      WaitForLoads<0>();
    });
  };
  EXPECT_EQ(fault_of_reading(0), "");
  EXPECT_THAT(fault_of_reading(1), HasSubstr("no wait covers it"));
}

TEST_F(LdsTest, ReportsLoadsThatCollideOrOutliveTheirWave) {
  EXPECT_THAT(FaultOf([&] {
                Fill(0);
                WaitForLoads<0>();
              }),
              HasSubstr("refills offset 0 while a load by wave 0"));
  EXPECT_THAT(FaultOf([&] { Fill(WaveIndex()); }), HasSubstr("ends with loads into LDS in flight"));
}

TEST_F(LdsTest, ReportsStrayAccesses) {
  EXPECT_THAT(FaultOf([&] { Fill(&SharedMemory<Slots>()[7][1], 0, 0); }),
              HasSubstr("a load into LDS is out of bounds"));
  EXPECT_THAT(FaultOf([&] { Fill(SharedMemory<Slots>(), 0, 16); }),
              HasSubstr("a memory access is out of bounds"));
  EXPECT_THAT(FaultOf([] { ReadLds(std::end(SharedMemory<Slots>()[7])); }),
              HasSubstr("a read of LDS is out of bounds"));
}

TEST_F(LdsTest, OnlyALanesOwnOffsetMayPutItOutOfRange) {
  U32x4 fetched = {1};
  EXPECT_EQ(FaultOf([&] {
              Fill(SharedMemory<Slots>()[WaveIndex()], kOutOfRange, 16);
              WaitForLoads<0>();
              fetched = ReadLds(SharedMemory<Slots>()[WaveIndex()]);
            }),
            "");
  EXPECT_EQ(fetched[0], 0);
  EXPECT_THAT(FaultOf([&] { Fill(SharedMemory<Slots>(), 0, kOutOfRange); }),
              HasSubstr("a scalar offset leads out of the buffer"));
}

TEST_F(LdsTest, CountsTheCyclesLostToBankConflicts) {
  EXPECT_EQ(ConflictsOf(0), 0);  // a broadcast
  EXPECT_EQ(ConflictsOf(1), 0);
  EXPECT_EQ(ConflictsOf(2), 4 * 1);
  EXPECT_EQ(ConflictsOf(8), 4 * 7);
}

}  // namespace
}  // namespace qmm::gpu::device
