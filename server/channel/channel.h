// The server's end of one channel, whose protocol is in proto/transport/channel_layout.h.
//
// The client can write any byte of the channel at any time. So the server keeps its own account of
// each slot, and copies what it reads before it checks it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "proto/transport/channel_layout.h"
#include "server/api/api.h"

namespace qmm::server {

// What all channels have in common. It outlives them.
struct ChannelContext {
  const Api& api;
  Quota kept_plans;                         // the memory of the plans that wait to be used again
  std::atomic<Duration> spin = Duration{};  // for the calls that are taken now, as in Job
  std::atomic<bool> draining = false;
};

// Thread-safe. Its running calls keep it alive.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // The region is large enough for the slots.
  Channel(ChannelContext& context, std::shared_ptr<Region> region, uint32_t slots, bool gpu_caller);

  // Starts the calls that are posted.
  void Poll();
  // Polls whenever the doorbell rings, until Close. It needs a thread to itself.
  void AnswerDoorbell();
  // Each watcher promises to Poll, and to do so once more after it has been removed.
  void AddWatcher();
  void RemoveWatcher();

  // Passes on the client's cancellations, and drops plans that are stale or unused. Returns whether
  // a call has come since the last time.
  bool Tend(TimePoint now);
  // Cancels the running calls, and takes no more.
  void Close();
  // Whether it has no unanswered call.
  bool idle();
  // Whether its caller cannot ring, so that someone has to Poll unasked.
  bool needs_polling() const { return gpu_caller_ && !closed_; }

 private:
  struct KeptPlan {
    std::shared_ptr<PreparedCall> call;
    Quota::Share bytes;
  };

  struct SlotState {
    std::atomic<bool> busy = false;  // from when a call is taken until it is answered
    std::atomic<bool> cancelled = false;
    // By request. A slot has its own, since a PreparedCall serves one job at a time.
    std::unordered_map<std::string, KeptPlan> plans;
  };

  // The word in which the client posts a slot's calls.
  std::atomic<uint32_t>& PostOf(uint32_t slot) const;
  bool IsPosted(uint32_t word) const { return word > (gpu_caller_ ? ChannelSlot::kFailed : 0u); }
  void Answer(uint32_t slot, bool succeeded, std::string_view answer);

  // These need the lock.
  void Take(uint32_t slot);
  absl::StatusOr<std::string_view> CopyRequest(uint64_t offset);  // into request_
  void Keep(SlotState& state, std::shared_ptr<PreparedCall> call);
  void DropStalePlans();
  void DropPlans();

  ChannelContext& context_;
  const std::shared_ptr<Region> region_;
  ChannelHeader& header_;
  const bool gpu_caller_;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;  // guards the rest, apart from the slots' atomics
  std::vector<SlotState> slots_;
  std::string request_;
  int watchers_ = 0;
  int64_t kept_bytes_ = 0;
  uint64_t removals_ = 0;  // of weights and regions, before the kept plans were made
  bool called_ = false;    // since the last Tend
  TimePoint last_called_;
};

}  // namespace qmm::server
