// The open channels, and the ways in which their calls are noticed. While calls come quickly, a
// stream worker polls every channel between its batches, so a call is found and run on one thread.
// Otherwise the client rings, which wakes a thread that the channel has for this. A GPU cannot
// ring, so while any channel has a GPU caller, one more thread polls those between naps.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "server/channel/channel.h"

namespace qmm::server {

// Thread-safe. It outlives the scheduler's workers, and the results of Open.
class ChannelTable {
 public:
  static constexpr int kMaxChannels = 256;
  static constexpr int64_t kMaxKeptPlanBytes = int64_t{64} << 20;
  // Long enough for what an engine does between two of a token's calls.
  static constexpr std::chrono::milliseconds kDefaultSpin{1};

  // A worker polls for `spin` after a channel's call, if the callers leave it a core.
  ChannelTable(const Api& api, Duration spin);
  ~ChannelTable();

  // The channel closes when the result goes.
  absl::StatusOr<std::shared_ptr<void>> Open(std::shared_ptr<Region> region, uint32_t slots,
                                             bool gpu_caller);
  std::unique_ptr<ChannelWatch> StartWatch();

  // Call it twenty times a second. It does not wait for the device.
  void Tend(TimePoint now);
  // Refuses new calls and waits for the rest. False if some are left at the deadline.
  bool Drain(TimePoint deadline);

 private:
  class Watcher;

  struct Entry {
    std::shared_ptr<Channel> channel;
    std::future<void> doorbell_thread;  // ready once the channel has closed
  };

  std::vector<std::shared_ptr<Channel>> List();
  void PollGpuCallers();  // until there are none
  void NoteChange();      // needs the lock

  const Duration spin_;
  const int cpus_;
  ChannelContext context_;
  std::atomic<uint64_t> changes_ = 0;  // to the set of channels
  std::atomic<bool> quiet_ = false;    // no channel has had a call for a while

  std::mutex mutex_;  // guards the rest
  std::vector<Entry> entries_;
  TimePoint last_called_;
  bool polling_ = false;
  std::future<void> poller_;
};

}  // namespace qmm::server
