// PutWeights and StageWeights: gathers an upload's messages, and has a stream pack the weights.
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <random>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/plugin/served.h"
#include "server/api/api.h"
#include "server/api/tensors.h"
#include "server/base/errors.h"

namespace qmm::server {
namespace {

// Takes what an upload of `bytes` needs beyond those that it has `already`.
absl::StatusOr<Quota::Share> AdmitUpload(Quota& quota, int64_t bytes, int64_t already = 0) {
  if (bytes > quota.limit()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "weights: the upload takes ", bytes, " bytes, and --max_upload_bytes is ", quota.limit()));
  }
  if (Quota::Share share = quota.Take(std::max<int64_t>(bytes - already, 0))) return share;
  return ShedError({ShedReason::kBytes, kDefaultRetryAfter}, "uploads fill --max_upload_bytes");
}

// Fresh pages, which take memory only as bytes arrive and go back to the system afterwards.
absl::StatusOr<Lease> MapUpload(int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "allocating the upload");
  // Small pages fault so slowly that messages pile up in gRPC's buffers. A refusal is harmless.
  madvise(data, bytes, MADV_HUGEPAGE);
  return Lease(static_cast<std::byte*>(data), [bytes](std::byte* p) { munmap(p, bytes); });
}

bool DescribesWeights(const v1::PutWeightsRequest& message) {
  return !message.name().empty() || message.has_activations() || message.weights().has_quantize() ||
         !message.weights().dense().shape().empty() ||
         !message.weights().quantized().shape().empty() || !message.bias().shape().empty() ||
         message.write_id() != 0 || message.has_restore();
}

absl::StatusOr<WriteRules> ReadRules(const v1::PutWeightsRequest& message, uint64_t server_id) {
  WriteRules rules{message.replace(), message.write_id() != 0 ? message.write_id() : RandomId()};
  if (!message.has_restore()) return rules;
  if (message.write_id() == 0) return Invalid("restore", "needs the write_id of the first write");
  const v1::Restore& restore = message.restore();
  rules.restore = {std::ranges::count(restore.taken_by(), server_id) > 0,
                   {restore.supersedes().begin(), restore.supersedes().end()}};
  return rules;
}

absl::StatusOr<StoreStep> DecodeUpload(Decoder& decoder, const v1::PutWeightsRequest& message,
                                       uint64_t server_id) {
  decoder.subject.weights = message.name().substr(0, kMaxNameBytes);
  StoreStep step{&decoder.engine.weights, message.name()};
  QMM_ASSIGN_OR_RETURN(step.weights, DecodeWeights(decoder, "weights", message.weights()));
  const Matrix& shape = step.weights.matrix.shape;
  decoder.subject.shape = {shape.rows, shape.cols};
  QMM_RETURN_IF_ERROR(CheckServedWeights(decoder.backend(), step.weights.format()));
  if (message.has_bias()) {
    QMM_ASSIGN_OR_RETURN(step.weights.bias, DecodeBias(decoder, "bias", message.bias(), shape.rows,
                                                       Slot::kWeightsInput));
  }
  if (message.activations().ByteSizeLong() > 0) {
    QMM_ASSIGN_OR_RETURN(step.activations, ReadOptions("activations", message.activations()));
    QMM_RETURN_IF_ERROR(
        CheckServed(decoder.backend(), {step.activations.format, step.weights.format()}));
  }
  QMM_ASSIGN_OR_RETURN(step.rules, ReadRules(message, server_id));
  QMM_RETURN_IF_ERROR(step.store->CheckRoom(step.name, step.weights.packed_bytes(), step.rules));
  return step;
}

// What an upload keeps from its start until its commit. Its job may outlast the RPC, or the
// reverse, so they share this.
struct UploadState {
  Call call;
  WeightStore::Write staged;
  // Its parts of --max_upload_bytes, which bound the staged weights that wait beside those that
  // they replace. The second is what padding adds beyond the estimate.
  Quota::Share allowance;
  Quota::Share padding;
};

class UploadJob final : public Job {
 public:
  UploadJob(const Api& api, std::shared_ptr<UploadState> state)
      : api_(api), state_(std::move(state)) {
    liveness = state_->call.caller.liveness;
  }

  absl::Status Add(const v1::PutWeightsRequest& message, const Rope& bytes) {
    if (!plan) return Begin(message, bytes);
    if (DescribesWeights(message)) {
      return Invalid("weights",
                     "only the first message describes them; later ones hold only bytes");
    }
    const v1::Operand& weights = message.weights();
    QMM_RETURN_IF_ERROR(Append("weights.dense.values", weights.dense().values(), bytes));
    QMM_RETURN_IF_ERROR(Append("weights.quantized.codes", weights.quantized().codes(), bytes));
    QMM_RETURN_IF_ERROR(Append("weights.quantized.scales", weights.quantized().scales(), bytes));
    return Append("bias.values", message.bias().values(), bytes);
  }

  absl::Status CheckComplete() const {
    if (!plan) return Invalid("weights", "the upload ended without a message");
    for (const Part& part : parts_) {
      if (part.received != part.bytes) return WrongSize(part, 0);
    }
    return absl::OkStatus();
  }

 private:
  struct Part {
    std::string field;
    std::byte* data;
    int64_t bytes;
    int64_t received;
  };

  bool staged() const { return state_->call.record.method == Method::kStageWeights; }

  absl::Status Begin(const v1::PutWeightsRequest& message, const Rope& bytes) {
    Engine& engine = api_.engine;
    Decoder decoder(engine, api_.plugins, liveness, state_->call.record.subject);
    decoder.upload = true;
    QMM_ASSIGN_OR_RETURN(StoreStep step, DecodeUpload(decoder, message, api_.server_id));
    step.staged = staged();
    const int64_t packed_bytes = step.weights.packed_bytes();
    decoder.draft.work.emplace_back(std::move(step));
    QMM_ASSIGN_OR_RETURN(plan, decoder.Finish());
    QMM_ASSIGN_OR_RETURN(metadata_, engine.CountMetadata(plan->metadata_bytes(), priority));

    const Placement placement(*plan, decoder.sources.shared);
    allowed_bytes_ = std::max(placement.host_bytes(), packed_bytes);
    QMM_ASSIGN_OR_RETURN(allowance_, AdmitUpload(engine.uploads, allowed_bytes_));
    QMM_ASSIGN_OR_RETURN(memory_, MapUpload(placement.host_bytes()));
    bindings = placement.Bind({memory_.get()}, nullptr);
    CopyInlineInputs(engine, decoder.sources, bindings.buffers, bytes, 0);
    for (const auto& [field, slot, received] : decoder.sources.inline_inputs) {
      parts_.push_back({field, static_cast<std::byte*>(bindings.buffers[slot].data),
                        plan->slots()[slot].bytes, received.size});
    }
    regions_ = std::move(decoder.sources.regions);
    return absl::OkStatus();
  }

  absl::Status Append(const std::string& field, const v1::Buffer& buffer, const Rope& bytes) {
    if (buffer.has_slice()) return Invalid(field, "only the first message may name a slice");
    const Extent extent = InlineBytes(buffer);
    if (extent.size == 0) return absl::OkStatus();
    const auto part = std::ranges::find(parts_, field, &Part::field);
    if (part == parts_.end()) return Invalid(field, "the first message has no such inline buffer");
    if (extent.size > part->bytes - part->received) return WrongSize(*part, extent.size);
    bytes.CopyTo(extent.offset, extent.size, part->data + part->received);
    part->received += extent.size;
    return absl::OkStatus();
  }

  static absl::Status WrongSize(const Part& part, int64_t more) {
    return Invalid(part.field, "expected ", part.bytes, " bytes for this shape and type, got ",
                   part.received + more);
  }

  void OnFinish(const absl::Status& status, const JobStats& /*stats*/) override {
    Call& call = state_->call;
    if (!status.ok()) return call.Finish(status);
    v1::PutWeightsResponse response;  // on the wire, StageWeightsResponse is the same
    WriteInfo(*write.weights, *response.mutable_weights());
    response.set_server_id(api_.server_id);
    response.set_replaced_write_id(write.replaced_write_id);
    if (!staged()) return call.Finish(status, SerializeSkeleton(response));

    absl::StatusOr<Quota::Share> padding =
        AdmitUpload(api_.engine.uploads, write.weights->packed->device_bytes(), allowed_bytes_);
    if (!padding.ok()) {
      write = {};
      return call.Finish(padding.status());
    }
    state_->staged = std::move(write);
    state_->allowance = allowance_;
    state_->padding = *std::move(padding);
    call.Send(status, SerializeSkeleton(response));  // it is recorded when it ends
  }

  const Api& api_;
  const std::shared_ptr<UploadState> state_;
  Quota::Share metadata_;
  Quota::Share allowance_;
  int64_t allowed_bytes_ = 0;
  Lease memory_;
  std::vector<std::shared_ptr<Region>> regions_;
  std::vector<Part> parts_;
};

class UploadImpl final : public Upload {
 public:
  UploadImpl(const Api& api, Method method, Caller caller, Respond respond)
      : api_(api),
        state_(new UploadState{{api.telemetry, method, std::move(caller), std::move(respond)}}),
        job_(std::make_shared<UploadJob>(api, state_)) {}

  absl::StatusOr<Progress> Add(const Rope& bytes) override {
    v1::StageWeightsRequest message;
    const bool staged = state_->call.record.method == Method::kStageWeights;
    QMM_RETURN_IF_ERROR(staged ? ParseSkeleton(bytes, message)
                               : ParseSkeleton(bytes, *message.mutable_part()));
    if (!job_) {
      if (!message.has_commit()) {
        return Invalid("step", "expected commit, as the weights are staged");
      }
      api_.engine.weights.Commit(state_->staged);
      EndStaged(absl::OkStatus());
      return Progress::kCommitted;
    }
    if (message.has_stage()) {
      Submit();
      return Progress::kSubmitted;
    }
    if (!message.has_part()) return Invalid("step", "expected part or stage");
    QMM_RETURN_IF_ERROR(job_->Add(message.part(), bytes));
    return Progress::kArriving;
  }

  void Submit() override {
    const absl::Status complete = job_->CheckComplete();
    complete.ok() ? api_.engine.scheduler->Submit(std::move(job_)) : Abandon(complete);
  }

  void Abandon(const absl::Status& why) override {
    job_ ? std::exchange(job_, nullptr)->Finish(why) : EndStaged(why);
  }

 private:
  // The name is free before the client hears that the upload has ended.
  void EndStaged(const absl::Status& status) {
    state_->staged = {};
    state_->allowance = state_->padding = nullptr;
    state_->call.Record(status);
  }

  const Api& api_;
  const std::shared_ptr<UploadState> state_;
  std::shared_ptr<UploadJob> job_;  // until it is submitted or abandoned
};

}  // namespace

uint64_t RandomId() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>(1)(random);
}

std::unique_ptr<Upload> Upload::Start(const Api& api, Method method, Caller caller,
                                      Respond respond) {
  return std::make_unique<UploadImpl>(api, method, std::move(caller), std::move(respond));
}

}  // namespace qmm::server
