#include "server/api/decoder.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status_macros.h"
#include "server/api/fields.h"

namespace qmm::server {

void CopyInlineInputs(Engine& engine, const BufferSources& sources, Buffers buffers,
                      const Rope& request, size_t offset) {
  for (const BufferSources::InlineInput& input : sources.inline_inputs) {
    const bool for_device =
        input.bytes.size >= CopyCrew::kLargeBytes && engine.backend.info().kind != DeviceKind::kCpu;
    engine.copiers.Run(input.bytes.size, [&](int64_t begin, int64_t bytes) {
      request.CopyTo(offset + input.bytes.offset + begin, bytes,
                     static_cast<std::byte*>(buffers[input.slot].data) + begin, for_device);
    });
  }
}

absl::StatusOr<SlotId> Decoder::Input(const std::string& field, const v1::Buffer& source,
                                      int64_t bytes, Slot::Kind kind) {
  const Extent received = InlineBytes(source);
  const uint64_t given = source.has_slice() ? source.slice().size() : received.size;
  const bool more_may_come = upload && !source.has_slice() && std::cmp_less(given, bytes);
  if (std::cmp_not_equal(given, bytes) && !more_may_come) {
    return Invalid(field, "expected ", bytes, " bytes for this shape and type, got ", given);
  }
  const SlotId slot = draft.Add({kind, bytes});
  if (source.has_slice()) {
    QMM_RETURN_IF_ERROR(Share(field + ".slice", source.slice(), slot));
  } else {
    sources.inline_inputs.push_back({field, slot, received});
  }
  return slot;
}

absl::StatusOr<SlotId> Decoder::Output(const std::string& field, const v1::RegionSlice* slice,
                                       int64_t bytes, v1::Buffer& response) {
  const SlotId slot = draft.Add({Slot::kOutput, bytes});
  if (slice == nullptr) {
    if (bytes > engine.limits.reply_bytes - reply_bytes_) {
      return absl::ResourceExhaustedError(
          absl::StrCat(field, ": the reply would take ", reply_bytes_ + bytes,
                       " bytes, and --max_reply_bytes is ", engine.limits.reply_bytes));
    }
    reply_bytes_ += bytes;
    SetPlaceholder(response, sources.inline_outputs.size());
    sources.inline_outputs.push_back(slot);
    return slot;
  }
  QMM_RETURN_IF_ERROR(Share(field, *slice, slot));
  if (std::cmp_less(slice->size(), bytes)) {
    return Invalid(field + ".size", "expected at least ", bytes, " bytes, got ", slice->size());
  }
  if (std::cmp_greater(slice->size(), bytes)) {
    sources.exact_outputs =
        Invalid(field + ".size", "expected exactly ", bytes, " bytes, got ", slice->size());
  }
  v1::RegionSlice& written = *response.mutable_slice();
  written.set_region(slice->region());
  written.set_offset(slice->offset());
  written.set_size(bytes);
  return slot;
}

absl::StatusOr<std::shared_ptr<const Plan>> Decoder::Finish() {
  std::ranges::sort(slices_, {}, &SliceUse::begin);
  const SliceUse* furthest[2] = {};  // the read slice and the written slice that end last so far
  for (const SliceUse& slice : slices_) {
    for (const SliceUse* other : furthest) {
      if (other == nullptr || other->end <= slice.begin) continue;
      if (slice.written || other->written) return Invalid(slice.field, "overlaps ", other->field);
    }
    const SliceUse*& same_kind = furthest[slice.written ? 1 : 0];
    if (same_kind == nullptr || slice.end > same_kind->end) same_kind = &slice;
  }
  sources.shared.resize(draft.slots.size());
  return std::make_shared<const Plan>(std::move(draft));
}

absl::Status Decoder::Share(const std::string& field, const v1::RegionSlice& slice, SlotId slot) {
  std::shared_ptr<Region> region = engine.regions.Find(slice.region());
  if (!region) return absl::NotFoundError(field + ".region: no open region has this handle");
  const auto size = static_cast<uint64_t>(region->size());
  if (slice.offset() > size || slice.size() > size - slice.offset()) {
    return Invalid(field, slice.size(), " bytes at offset ", slice.offset(),
                   " are outside the region's ", size);
  }
  const Buffer whole = region->buffer();
  sources.regions.push_back(std::move(region));
  sources.shared.resize(slot + 1);
  sources.shared[slot] = {static_cast<std::byte*>(whole.data) + slice.offset(), whole.memory};

  const Slot& use = draft.slots[slot];
  const auto begin = reinterpret_cast<uintptr_t>(sources.shared[slot].data);
  if (use.bytes > 0)
    slices_.push_back({begin, begin + use.bytes, use.kind == Slot::kOutput, field});
  return absl::OkStatus();
}

}  // namespace qmm::server
