#include "server/channel/channel_table.h"

#include <algorithm>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/host.h"

namespace qmm::server {

class ChannelTable::Watcher final : public ChannelWatch {
 public:
  explicit Watcher(ChannelTable& table) : table_(table) {}
  ~Watcher() override { Release(); }

  void Poll() override {
    if (const uint64_t changes = table_.changes_; changes != seen_) {
      seen_ = changes;
      Release();
      channels_ = table_.List();
      for (const auto& channel : channels_) channel->AddWatcher();
    }
    for (const auto& channel : channels_) channel->Poll();
  }

 private:
  void Release() {
    for (const auto& channel : channels_) {
      channel->RemoveWatcher();
      channel->Poll();
    }
  }

  ChannelTable& table_;
  uint64_t seen_ = 0;
  std::vector<std::shared_ptr<Channel>> channels_;
};

ChannelTable::ChannelTable(const Api& api, Duration spin)
    : spin_(spin), cpus_(UsableCpus()), context_{api, Quota(kMaxKeptPlanBytes)} {}

ChannelTable::~ChannelTable() {
  for (const Entry& entry : entries_) entry.channel->Close();
}

absl::StatusOr<std::shared_ptr<void>> ChannelTable::Open(std::shared_ptr<Region> region,
                                                         uint32_t slots, bool gpu_caller) {
  const auto channel = std::make_shared<Channel>(context_, std::move(region), slots, gpu_caller);
  const std::lock_guard lock(mutex_);
  if (entries_.size() >= kMaxChannels) {
    return absl::ResourceExhaustedError(absl::StrCat("channel_slots: the server has its limit of ",
                                                     kMaxChannels, " channels open"));
  }
  try {
    if (gpu_caller && !polling_) {
      poller_ = std::async(std::launch::async, &ChannelTable::PollGpuCallers, this);
      polling_ = true;
    }
    entries_.push_back(
        {channel, std::async(std::launch::async, &Channel::AnswerDoorbell, channel.get())});
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("starting a channel's thread: ", error.what()));
  }
  NoteChange();
  return std::shared_ptr<void>(channel.get(), [channel](void*) { channel->Close(); });
}

std::unique_ptr<ChannelWatch> ChannelTable::StartWatch() {
  return std::make_unique<Watcher>(*this);
}

void ChannelTable::Tend(TimePoint now) {
  const auto callers =
      std::ranges::count_if(List(), [now](const auto& channel) { return channel->Tend(now); });
  context_.spin = std::max<int64_t>(callers, 1) < cpus_ ? spin_ : Duration{};

  const std::lock_guard lock(mutex_);
  if (callers > 0) last_called_ = now;
  quiet_ = now - last_called_ > std::chrono::seconds(1);
  const auto closed = [](const Entry& entry) {
    return entry.doorbell_thread.wait_for(Duration{}) == std::future_status::ready;
  };
  if (std::erase_if(entries_, closed) > 0) NoteChange();
}

bool ChannelTable::Drain(TimePoint deadline) {
  context_.draining = true;
  while (!std::ranges::all_of(List(), &Channel::idle)) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

std::vector<std::shared_ptr<Channel>> ChannelTable::List() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Channel>> channels(entries_.size());
  std::ranges::transform(entries_, channels.begin(), &Entry::channel);
  return channels;
}

void ChannelTable::PollGpuCallers() {
  // A call waits for a nap at most, and only if no worker is spinning.
  const auto nap = [this] { return std::chrono::microseconds(quiet_ ? 1000 : 50); };
  for (std::vector<std::shared_ptr<Channel>> channels;; std::this_thread::sleep_for(nap())) {
    {
      const std::lock_guard lock(mutex_);
      for (const Entry& entry : entries_) {
        if (entry.channel->needs_polling()) channels.push_back(entry.channel);
      }
      polling_ = !channels.empty();
      if (!polling_) return;
    }
    for (const auto& channel : channels) channel->Poll();
    channels.clear();
  }
}

void ChannelTable::NoteChange() {
  ++changes_;
  context_.api.telemetry.SetChannels(std::ssize(entries_));
}

}  // namespace qmm::server
