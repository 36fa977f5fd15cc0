#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <utility>

#include "kernels/plugin/served.h"
#include "kernels/plugin/status_macros.h"
#include "server/api/api.h"
#include "server/api/describe.h"
#include "server/api/tensors.h"
#include "server/core/errors.h"

namespace qmm::server {
namespace {

// Fresh pages, which take memory only as bytes arrive and go back to the system afterwards.
absl::StatusOr<Lease> MapUpload(Quota& quota, int64_t bytes) {
  if (bytes > quota.limit()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "weights: the upload takes ", bytes, " bytes, and --max_upload_bytes is ", quota.limit()));
  }
  const Quota::Share share = quota.Take(bytes);
  if (!share) {
    return ShedError({ShedReason::kBytes, kDefaultRetryAfter}, "uploads fill --max_upload_bytes");
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "allocating the upload");
  return Lease(static_cast<std::byte*>(data), [bytes, share](std::byte* p) { munmap(p, bytes); });
}

bool DescribesWeights(const v1::PutWeightsRequest& message) {
  return !message.name().empty() || message.has_activations() || message.weights().has_quantize() ||
         !message.weights().dense().shape().empty() ||
         !message.weights().quantized().shape().empty() || !message.bias().shape().empty();
}

class StagedUpload final : public Upload {
 public:
  StagedUpload(const Api& api, std::shared_ptr<Call> call) : api_(api), call_(std::move(call)) {}

  absl::Status Add(const Rope& bytes) override {
    v1::PutWeightsRequest message;
    QMM_RETURN_IF_ERROR(ParseSkeleton(bytes, message));
    if (!std::exchange(started_, true)) return Begin(message, bytes);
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

  void Commit() override {
    const absl::Status complete = CheckComplete();
    SubmitOrFail(api_, std::move(call_), complete);
  }

  void Abandon(const absl::Status& why) override { SubmitOrFail(api_, std::move(call_), why); }

 private:
  struct Part {
    std::string field;
    std::byte* data;
    int64_t bytes;
    int64_t received;
  };

  absl::Status Begin(const v1::PutWeightsRequest& message, const Rope& bytes) {
    Engine& engine = api_.engine;
    Plan plan(engine, *call_, /*upload=*/true);
    QMM_ASSIGN_OR_RETURN(WeightsInput input, PlanWeights(plan, "weights", message.weights()));
    const Matrix stored{
        .format = FormatOf(input), .rows = input.matrix->rows, .cols = input.matrix->cols};
    QMM_RETURN_IF_ERROR(CheckServedWeights(plan.backend(), stored.format));
    if (message.has_bias()) {
      QMM_ASSIGN_OR_RETURN(input.bias,
                           PlanBias(plan, "bias", message.bias(), stored.rows, Role::kWeights));
    }
    QuantizeOptions activations;
    if (message.activations().ByteSizeLong() > 0) {
      QMM_ASSIGN_OR_RETURN(activations, ReadOptions("activations", message.activations()));
      QMM_RETURN_IF_ERROR(CheckServed(plan.backend(), {activations.format, stored.format}));
    }
    QMM_RETURN_IF_ERROR(engine.weights.CheckRoom(
        message.name(), PackedBytesEstimate(stored.format, stored.rows, stored.cols)));

    QMM_ASSIGN_OR_RETURN(const Lease memory, MapUpload(engine.uploads, plan.layout.bytes()));
    call_->Hold(memory);
    plan.layout.Bind(memory.get(), Memory::kHost, bytes);
    for (const auto& [field, target, size, received] : plan.layout.arrivals()) {
      parts_.push_back({field, static_cast<std::byte*>(target->data), size, received.size});
    }

    const auto response = std::make_shared<v1::PutWeightsResponse>();
    call_->bytes = kSlowJobBytes;
    call_->work = [&engine, response, name = message.name(), input, activations,
                   replace = message.replace()](Stream& stream) -> absl::Status {
      QMM_ASSIGN_OR_RETURN(const WeightStore::Entry entry,
                           engine.weights.Put(stream, name, input, activations, replace));
      Describe(*entry, *response->mutable_weights());
      return absl::OkStatus();
    };
    call_->make_reply = [response](const JobStats&) { return SerializeSkeleton(*response); };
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

  absl::Status CheckComplete() const {
    if (!started_) return Invalid("weights", "the upload ended without a message");
    for (const Part& part : parts_) {
      if (part.received != part.bytes) return WrongSize(part, 0);
    }
    return absl::OkStatus();
  }

  static absl::Status WrongSize(const Part& part, int64_t more) {
    return Invalid(part.field, "expected ", part.bytes, " bytes for this shape and type, got ",
                   part.received + more);
  }

  const Api& api_;
  std::shared_ptr<Call> call_;
  bool started_ = false;
  std::vector<Part> parts_;
};

}  // namespace

std::unique_ptr<Upload> Upload::Start(const Api& api, Caller caller, Respond respond) {
  return std::make_unique<StagedUpload>(
      api, std::make_shared<Call>(api.telemetry, Rpc::kPutWeights, std::move(caller),
                                  std::move(respond)));
}

}  // namespace qmm::server
