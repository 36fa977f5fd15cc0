// Validates a request's buffers, and gathers what decoding the request produces: the draft of its
// plan, and where the caller has put each buffer. Nothing is allocated or copied yet.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/plugin/loader.h"
#include "proto/codec/skeleton.h"
#include "server/engine/engine.h"
#include "server/telemetry/telemetry.h"

namespace qmm::server {

// Where a request has its buffers.
struct BufferSources {
  struct InlineInput {
    std::string field;
    SlotId slot;
    Extent bytes;  // in an upload, perhaps only the first of them
  };

  std::vector<InlineInput> inline_inputs;
  std::vector<SlotId> inline_outputs;            // in the order of the response's placeholders
  std::vector<Buffer> shared;                    // by slot, as Placement takes them
  std::vector<std::shared_ptr<Region>> regions;  // that those lie in
  absl::Status exact_outputs;                    // an error if an output is shorter than its slice
};

// Copies the inline inputs into their bound buffers. Their extents count from `offset` in
// `request`.
void CopyInlineInputs(Engine& engine, const BufferSources& sources, Buffers buffers,
                      const Rope& request, size_t offset);

// `field` is the path of a buffer in the request, for errors.
class Decoder {
 public:
  Decoder(Engine& engine, const PluginRegistry& plugins, const Liveness& liveness,
          CallSubject& subject)
      : engine(engine), plugins(plugins), liveness(liveness), subject(subject) {}

  absl::StatusOr<SlotId> Input(const std::string& field, const v1::Buffer& source, int64_t bytes,
                               Slot::Kind kind = Slot::kInput);
  // In `slice` if that is not null, else inline. `response` is made to say which.
  absl::StatusOr<SlotId> Output(const std::string& field, const v1::RegionSlice* slice,
                                int64_t bytes, v1::Buffer& response);
  SlotId Scratch(int64_t bytes, SlotId beside = kNoSlot) {
    return draft.Add({Slot::kScratch, bytes, beside});
  }

  // Refuses outputs that overlap each other or an input. It leaves `sources` complete.
  absl::StatusOr<std::shared_ptr<const Plan>> Finish();

  const BackendInfo& backend() const { return engine.backend.info(); }

  Engine& engine;
  const PluginRegistry& plugins;
  const Liveness& liveness;
  CallSubject& subject;
  bool upload = false;  // later messages may bring the rest of an inline input
  PlanDraft draft;
  BufferSources sources;

 private:
  struct SliceUse {
    uintptr_t begin;
    uintptr_t end;
    bool written;
    std::string field;
  };

  // Puts `slot` in the slice, which must lie within an open region.
  absl::Status Share(const std::string& field, const v1::RegionSlice& slice, SlotId slot);

  int64_t reply_bytes_ = 0;
  std::vector<SliceUse> slices_;
};

}  // namespace qmm::server
