#include "server/channel/channel.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "proto/transport/futex.h"
#include "server/api/fields.h"
#include "server/api/prepared_call.h"
#include "server/base/errors.h"

namespace qmm::server {
namespace {

// One channel may fill this part of the kept plans' memory, which is room for thousands of plans.
constexpr int64_t kLargestShare = 4;
constexpr std::chrono::seconds kKeepUnusedPlans(10);
// A client that clears its doorbell can make the thread miss Close. The thread then notices this
// late.
constexpr std::chrono::seconds kLongestSleep(1);

}  // namespace

Channel::Channel(ChannelContext& context, std::shared_ptr<Region> region, uint32_t slots,
                 bool gpu_caller)
    : context_(context),
      region_(std::move(region)),
      header_(HeaderOf(region_->buffer().data)),
      gpu_caller_(gpu_caller),
      slots_(slots) {}

void Channel::Poll() {
  for (uint32_t slot = 0; slot < slots_.size(); ++slot) {
    if (!IsPosted(PostOf(slot)) || slots_[slot].busy) continue;
    const std::lock_guard lock(mutex_);
    Take(slot);
  }
}

void Channel::AnswerDoorbell() {
  for (header_.doorbell = 0; !closed_; header_.doorbell = 0) {
    Poll();
    FutexWait(header_.doorbell, 0, kLongestSleep);
  }
}

void Channel::AddWatcher() {
  const std::lock_guard lock(mutex_);
  if (watchers_++ == 0) header_.watched = 1;
}

void Channel::RemoveWatcher() {
  const std::lock_guard lock(mutex_);
  if (--watchers_ == 0) header_.watched = 0;
}

bool Channel::Tend(TimePoint now) {
  const std::lock_guard lock(mutex_);
  for (uint32_t slot = 0; slot < slots_.size(); ++slot) {
    if (slots_[slot].busy && SlotOf(&header_, slot).cancelled != 0) slots_[slot].cancelled = true;
  }
  if (called_) last_called_ = now;
  now - last_called_ > kKeepUnusedPlans ? DropPlans() : DropStalePlans();
  return std::exchange(called_, false);
}

void Channel::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (SlotState& state : slots_) state.cancelled = true;
  DropPlans();
  header_.doorbell = 1;
  FutexWake(header_.doorbell);
}

bool Channel::idle() {
  const std::lock_guard lock(mutex_);
  return std::ranges::none_of(slots_, [](const SlotState& state) { return state.busy.load(); });
}

std::atomic<uint32_t>& Channel::PostOf(uint32_t slot) const {
  return gpu_caller_ ? SlotOf(&header_, slot).state : header_.posted[slot];
}

void Channel::Answer(uint32_t slot, bool succeeded, std::string_view answer) {
  ChannelSlot& shared = SlotOf(&header_, slot);
  std::memcpy(shared.answer, answer.data(), answer.size());
  slots_[slot].busy = false;
  shared.answer_bytes = answer.size();
  if (shared.sleeping != 0) FutexWake(shared.answer_bytes);
  if (!gpu_caller_) return;
  if (succeeded) ++shared.successes;
  shared.state = succeeded ? ChannelSlot::kSucceeded : ChannelSlot::kFailed;
}

void Channel::Take(uint32_t slot) {
  SlotState& state = slots_[slot];
  if (closed_ || state.busy) return;
  uint32_t offset = PostOf(slot);
  if (!IsPosted(offset) || !PostOf(slot).compare_exchange_strong(offset, 0)) return;
  state.busy = true;
  state.cancelled = false;
  called_ = true;

  Caller caller = {.liveness = {DeadlineAfter(Clock::now(), SlotOf(&header_, slot).timeout_micros),
                                {shared_from_this(), &state.cancelled}},
                   .gpu = gpu_caller_,
                   .spin = context_.spin};
  Respond respond = [this, slot](const absl::Status& status, const Reply& reply) {
    Answer(slot, status.ok(), reply.text);
  };
  const absl::StatusOr<std::string_view> request =
      context_.draining ? ShuttingDown() : CopyRequest(offset);
  DropStalePlans();
  const auto kept = request.ok() ? state.plans.find(request_) : state.plans.end();
  if (kept != state.plans.end()) {
    return ServeAgain(context_.api, kept->second.call, std::move(caller), std::move(respond));
  }
  auto call = ServeOnChannel(context_.api, request, std::move(caller), std::move(respond));
  if (call) Keep(state, std::move(call));
}

absl::StatusOr<std::string_view> Channel::CopyRequest(uint64_t offset) {
  const auto* memory = static_cast<const char*>(region_->buffer().data);
  const auto size = static_cast<uint64_t>(region_->size());
  const uint64_t begin = offset + sizeof(uint32_t);
  uint32_t bytes = 0;
  if (begin <= size) std::memcpy(&bytes, memory + offset, sizeof bytes);
  // The fence keeps the compiler from reading the length again after it has been checked.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (bytes > kMaxChannelRequestBytes) {
    return Invalid("request", "expected at most ", kMaxChannelRequestBytes, " bytes, got ", bytes);
  }
  if (begin + bytes > size)
    return Invalid("request", "the one at offset ", offset, " ends outside the channel's ", size,
                   " bytes");
  return request_.assign(memory + begin, bytes);
}

void Channel::Keep(SlotState& state, std::shared_ptr<PreparedCall> call) {
  const int64_t bytes = call->metadata_bytes() + std::ssize(request_);
  if (kept_bytes_ + bytes > context_.kept_plans.limit() / kLargestShare) DropPlans();
  Quota::Share share = context_.kept_plans.Take(bytes);
  if (!share) return DropPlans();  // which makes room for the requests that are in use now
  kept_bytes_ += bytes;
  state.plans.emplace(request_, KeptPlan{std::move(call), std::move(share)});
}

void Channel::DropStalePlans() {
  const Engine& engine = context_.api.engine;
  const uint64_t removals = engine.weights.removals() + engine.regions.removals();
  if (std::exchange(removals_, removals) != removals) DropPlans();
}

void Channel::DropPlans() {
  if (std::exchange(kept_bytes_, 0) == 0) return;
  for (SlotState& state : slots_) state.plans.clear();
}

}  // namespace qmm::server
