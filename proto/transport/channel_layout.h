// The memory of a channel, and the protocol that its two ends follow. Like qmm.proto, it is fixed.
//
// A channel is a host region that begins with a ChannelHeader and some ChannelSlots. The rest is
// the client's, for requests and tensors. A slot carries one call at a time:
//
//  1. The client writes a request somewhere in the region: a 32-bit length, and a serialized
//     TaggedCall of that many bytes. Its tensors and outputs are slices of any region.
//  2. It sets the slot's `timeout_micros`, clears `cancelled` and `answer_bytes`, and stores the
//     request's offset in its word of `posted`.
//  3. Unless the server has set `watched`, the client rings the doorbell.
//  4. The server copies the request, and clears that word of `posted`. When the call has ended, it
//     writes a TaggedAnswer to `answer` and stores its length in `answer_bytes`.
//  5. The client polls `answer_bytes` briefly. Before it sleeps on that word, it rings if its call
//     is still posted, and sets `sleeping`, which tells the server to wake it.
//
// To ring is to store 1 in `doorbell`, and wake the futex there. The stores of steps 2, 4 and 5
// must be visible before the loads that follow them.
//
// The server prepares a plan the first time that it sees a request, and runs that plan again for
// the same bytes, so a client should keep a repeated call's tensors in the same places.
//
// A client that gives up on a call sets `cancelled`, and leaves the slot and the call's tensors
// alone until it is answered. Once the channel's OpenRegion call has ended, no answer need come.
//
// On a channel opened with `gpu_caller`, a GPU's stream makes the calls. All that a stream can do
// is store a word and wait for one, so it uses the slot's `state` in place of `posted`, and never
// rings:
//
//  1. The stream stores the request's offset in `state`.
//  2. The server, which polls such a channel for as long as it is open, replaces that with kTaken.
//     When the call has ended, it writes the answer as above, and then kSucceeded or kFailed.
//  3. The stream waits until the lowest bit of `state` or of `abandoned` is set. So the offset must
//     be even, and a failure leaves the stream waiting.
//  4. A thread of the client watches for failures and for a dead or frozen server. It may post the
//     call again. Or it sets every bit of `abandoned`, which ends this wait and all later ones.
//  5. The stream ORs `abandoned` into the outputs as it copies them, which turns them into NaN.
//
// A stream cannot read the shapes in an answer, so its outputs must fill their slices exactly.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace qmm {

inline constexpr uint32_t kMaxChannelSlots = 64;
inline constexpr uint32_t kMaxChannelRequestBytes = 8192;

// What each end writes most has cache lines of its own.
struct ChannelHeader {
  // While this is 1, the server finds posted calls by itself, though perhaps only after the small
  // batch that it is running.
  alignas(64) std::atomic<uint32_t> watched;
  alignas(64) std::atomic<uint32_t> doorbell;
  alignas(256) std::atomic<uint32_t> posted[kMaxChannelSlots];
};

struct ChannelSlot {
  // From when the server takes the call; 0 for none. It stands in for the TaggedCall's own.
  alignas(64) std::atomic<uint64_t> timeout_micros;
  std::atomic<uint32_t> sleeping;
  std::atomic<uint32_t> cancelled;

  // These are for a GPU caller, which reads the first two as one 64-bit word.
  enum State : uint32_t { kTaken = 0, kSucceeded = 1, kFailed = 2 };
  std::atomic<uint32_t> state;      // a State, or the offset of a posted request
  std::atomic<uint32_t> abandoned;  // the server never touches it
  std::atomic<uint32_t> successes;  // a count, which tells one long call from many short ones

  alignas(64) std::atomic<uint32_t> answer_bytes;
  char answer[16384 - 68];
};

static_assert(sizeof(ChannelHeader) == 512 && offsetof(ChannelHeader, posted) == 256);
static_assert(sizeof(ChannelSlot) == 16384 && offsetof(ChannelSlot, answer) == 68);
static_assert(offsetof(ChannelSlot, state) == 16);

// Where the client's part of the region begins.
constexpr size_t ChannelBytes(uint32_t slots) {
  return sizeof(ChannelHeader) + slots * sizeof(ChannelSlot);
}

inline ChannelHeader& HeaderOf(void* channel) { return *static_cast<ChannelHeader*>(channel); }

inline ChannelSlot& SlotOf(void* channel, uint32_t slot) {
  return *reinterpret_cast<ChannelSlot*>(static_cast<std::byte*>(channel) + ChannelBytes(slot));
}

}  // namespace qmm
