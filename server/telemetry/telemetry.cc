#include "server/telemetry/telemetry.h"

#include <unistd.h>

#include <atomic>
#include <exception>
#include <fstream>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/build_info.h"
#include "prometheus/counter.h"
#include "prometheus/exposer.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "proto/transport/address.h"
#include "server/base/errors.h"
#include "server/engine/engine.h"
#include "server/telemetry/log.h"

namespace qmm::server {
namespace {

using prometheus::Counter;
using prometheus::Histogram;
using prometheus::MetricFamily;

constexpr int kStatusCodes = 17;

double ToSeconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

Histogram::BucketBoundaries TimeBuckets() {
  return {1e-5,  2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,
          0.025, 0.05,   0.1,  0.25, 0.5,    1,    2.5,  5,      10,   30};
}

Histogram::BucketBoundaries PowersOfTwo(int largest) {
  Histogram::BucketBoundaries buckets;
  for (int bound = 1; bound <= largest; bound *= 2) buckets.push_back(bound);
  return buckets;
}

std::string ShapeText(const std::array<int64_t, 3>& shape) {
  if (shape == std::array<int64_t, 3>{}) return "";
  return absl::StrJoin(shape.begin(), shape.end() - (shape[2] == 0 ? 1 : 0), "x");
}

int64_t ProcessResidentBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

// The values that are read when they are scraped, and so cost a call nothing.
class Levels final : public prometheus::Collectable {
 public:
  explicit Levels(Engine& engine) : engine_(engine) {}

  std::vector<MetricFamily> Collect() const override {
    const auto gauge = [](const char* name, const char* help, double value) {
      MetricFamily family{name, help, prometheus::MetricType::Gauge};
      family.metric.emplace_back().gauge.value = value;
      return family;
    };
    MetricFamily busy{"qmm_device_busy_seconds_total", "Time with at least one batch running.",
                      prometheus::MetricType::Counter};
    busy.metric.emplace_back().counter.value = ToSeconds(engine_.scheduler->busy_time());
    return {
        busy,
        gauge("qmm_queue_depth", "Calls waiting for a stream.", engine_.scheduler->queue_depth()),
        gauge("qmm_queued_bytes", "Inline tensors of unanswered calls and unsent replies.",
              engine_.pinned.leased_bytes()),
        gauge("qmm_staging_pool_bytes", "Pinned memory kept for inline tensors.",
              engine_.pinned.pooled_bytes()),
        gauge("qmm_metadata_bytes", "Plans of unanswered calls, and unsent replies less tensors.",
              engine_.metadata.used()),
        gauge("qmm_upload_bytes", "Memory reserved by uploads in progress.",
              engine_.uploads.used()),
        gauge("qmm_resident_bytes", "Device memory of named weights.", engine_.weights.bytes()),
        gauge("qmm_resident_weights", "Named weights.", engine_.weights.count()),
        gauge("qmm_scratch_bytes", "Working memory that the back end keeps between calls.",
              engine_.backend.ScratchBytes()),
        gauge("qmm_region_bytes", "Memory shared with local callers.",
              engine_.regions.quota().used()),
        gauge("process_resident_memory_bytes", "Resident memory of the process.",
              ProcessResidentBytes())};
  }

 private:
  Engine& engine_;
};

class PrometheusTelemetry final : public Telemetry {
 public:
  PrometheusTelemetry(Engine& engine, const std::string& backend, Duration slow_call)
      : slow_call_(slow_call), levels_(std::make_shared<Levels>(engine)) {
    auto& durations = Add(prometheus::BuildHistogram(), "qmm_request_duration_seconds",
                          "From a request's arrival until its reply is handed to its transport.");
    for (size_t method = 0; method < kMethodNames.size(); ++method) {
      durations_[method] = &durations.Add({{"rpc", kMethodNames[method]}}, TimeBuckets());
      Requests(method, absl::StatusCode::kOk);
    }
    auto& stages = Add(prometheus::BuildHistogram(), "qmm_stage_duration_seconds",
                       "The time that compute calls spend in each stage.");
    for (size_t i = 0; const char* stage : {"decode", "queue", "execute", "encode"}) {
      stages_[i++] = &stages.Add({{"stage", stage}}, TimeBuckets());
    }
    auto& shed = Add(prometheus::BuildCounter(), "qmm_shed_total", "Calls shed under overload.");
    for (size_t i = 0; const char* reason : {"bytes", "calls", "delay", "name"}) {
      shed_[i++] = &shed.Add({{"reason", reason}});
    }
    auto& limits = Add(prometheus::BuildGauge(), "qmm_limit_bytes", "The limits on memory.");
    limits.Add({{"limit", "queued"}}).Set(engine.limits.queued_bytes);
    limits.Add({{"limit", "metadata"}}).Set(engine.limits.metadata_bytes);
    limits.Add({{"limit", "resident"}}).Set(engine.limits.resident_bytes);
    limits.Add({{"limit", "region"}}).Set(engine.limits.region_bytes);
    limits.Add({{"limit", "upload"}}).Set(engine.limits.upload_bytes);
    Add(prometheus::BuildGauge(), "qmm_build_info", "Always 1; the labels describe the server.")
        .Add({{"version", BuildRelease()}, {"backend", backend}})
        .Set(1);
  }

  // Stopping the HTTP server takes seconds, so it is left to the process's exit, with nothing to
  // read.
  ~PrometheusTelemetry() override {
    if (!exposer_) return;
    exposer_->RemoveCollectable(registry_);
    exposer_->RemoveCollectable(levels_);
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new)
    static auto* const abandoned = new std::vector<std::unique_ptr<prometheus::Exposer>>;
    abandoned->push_back(std::move(exposer_));
  }

  absl::StatusOr<std::string> Expose(const std::string& address) override {
    std::optional<HostPort> bound = HostPort::Parse(address);
    if (!bound) {
      return absl::InvalidArgumentError("--metrics_listen: expected HOST:PORT, got " +
                                        Quoted(address));
    }
    try {
      // A connection takes a thread until it has sent its request, so silent ones are soon dropped.
      exposer_ = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
          "listening_ports", address, "num_threads", "16", "request_timeout_ms", "2000"});
    } catch (const std::exception&) {
      return absl::UnavailableError("--metrics_listen: cannot listen on " + Quoted(address) +
                                    "; is the port in use?");
    }
    exposer_->RegisterCollectable(registry_);
    exposer_->RegisterCollectable(levels_);
    bound->port = exposer_->GetListeningPorts().front();
    return bound->ToString();
  }

  void RecordCall(const CallRecord& call, const absl::Status& status) override {
    const auto method = static_cast<size_t>(call.method);
    Requests(method, status.code()).Increment();
    if (call.on_channel) channel_calls_.Increment();
    durations_[method]->Observe(ToSeconds(call.total));
    if (IsCompute(call.method) && status.ok()) {
      const Duration stages[] = {call.decode, call.stats.queued, call.stats.executed, call.encode};
      for (size_t i = 0; i < stages_.size(); ++i) stages_[i]->Observe(ToSeconds(stages[i]));
    }
    if (status.ok()) {
      if (IsCompute(call.method) && call.total >= slow_call_) {
        LogCall(slow_lines_, LogLevel::kWarning, call, status);
      }
    } else if (const auto overload = GetOverload(status)) {
      shed_[static_cast<size_t>(overload->reason)]->Increment();
      LogCall(shed_lines_, LogLevel::kInfo, call, status);
    } else if (absl::IsInternal(status) || absl::IsUnknown(status)) {
      LogCall(error_lines_, LogLevel::kError, call, status);
    } else {
      LogCall(failed_lines_, LogLevel::kInfo, call, status);
    }
  }

  void RecordBatch(const Batch& batch) override {
    if (batch.rows == 0) return;  // an upload or an empty tensor
    batch_rows_.Observe(batch.rows);
    batch_requests_.Observe(batch.jobs.size());
  }

  void SetReady(bool ready) override { ready_.Set(ready ? 1 : 0); }
  void SetChannels(int64_t open) override { channels_.Set(open); }

 private:
  template <typename Builder>
  auto Add(Builder builder, const char* name, const char* help)
      -> decltype(builder.Register(std::declval<prometheus::Registry&>())) {
    return builder.Name(name).Help(help).Register(*registry_);
  }

  Counter& Requests(size_t method, absl::StatusCode code) {
    std::atomic<Counter*>& cached = requests_by_code_[method][static_cast<int>(code)];
    if (cached == nullptr) {
      cached =
          &requests_.Add({{"rpc", kMethodNames[method]}, {"code", absl::StatusCodeToString(code)}});
    }
    return *cached;
  }

  static void LogCall(LogBudget& budget, LogLevel level, const CallRecord& call,
                      const absl::Status& status) {
    if (!budget.Admits(level)) return;
    const auto millis = [](Duration duration) { return absl::StrCat(ToSeconds(duration) * 1e3); };
    Log(level, status.ok() ? "slow call" : "call failed",
        {{"rpc", kMethodNames[static_cast<size_t>(call.method)]},
         {"code", absl::StatusCodeToString(status.code())},
         {"message", std::string(status.message())},
         {"weights", call.subject.weights},
         {"shape", ShapeText(call.subject.shape)},
         {"trace_id", std::string(call.trace_id)},
         {"total_ms", millis(call.total)},
         {"queue_ms", status.ok() ? millis(call.stats.queued) : ""},
         {"execute_ms", status.ok() ? millis(call.stats.executed) : ""}});
  }

  const Duration slow_call_;
  const std::shared_ptr<Levels> levels_;
  const std::shared_ptr<prometheus::Registry> registry_ = std::make_shared<prometheus::Registry>();
  prometheus::Family<Counter>& requests_ =
      Add(prometheus::BuildCounter(), "qmm_requests_total", "Finished calls.");
  Histogram& batch_rows_ = Add(prometheus::BuildHistogram(), "qmm_batch_rows", "Rows in a batch.")
                               .Add({}, PowersOfTwo(16384));
  Histogram& batch_requests_ =
      Add(prometheus::BuildHistogram(), "qmm_batch_requests", "Calls in a batch.")
          .Add({}, PowersOfTwo(1024));
  prometheus::Gauge& ready_ =
      Add(prometheus::BuildGauge(), "qmm_ready", "1 while health is SERVING.").Add({});
  prometheus::Gauge& channels_ =
      Add(prometheus::BuildGauge(), "qmm_channels", "Open channels of local callers.").Add({});
  Counter& channel_calls_ = Add(prometheus::BuildCounter(), "qmm_channel_calls_total",
                                "Finished calls that came by a channel.")
                                .Add({});
  std::atomic<Counter*> requests_by_code_[kMethodNames.size()][kStatusCodes] = {};
  std::array<Histogram*, kMethodNames.size()> durations_{};
  std::array<Histogram*, 4> stages_{};
  std::array<Counter*, 4> shed_{};
  LogBudget shed_lines_{"shed"};
  LogBudget failed_lines_{"failed"};
  LogBudget slow_lines_{"slow"};
  LogBudget error_lines_{"error"};
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace

std::unique_ptr<Telemetry> Telemetry::Create(Engine& engine, const std::string& backend,
                                             Duration slow_call) {
  return std::make_unique<PrometheusTelemetry>(engine, backend, slow_call);
}

}  // namespace qmm::server
