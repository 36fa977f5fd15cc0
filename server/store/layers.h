// Feed-forward layers over resident weights. A request names a layer by patterns that stand for
// hundreds of matrices, so the matrices are found and checked once, and the layer is kept.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/plugin/backend.h"
#include "server/base/executor.h"
#include "server/store/weights.h"

namespace qmm::server {

// What stands for an expert's id in the names of a layer with experts.
inline constexpr char kExpertPlaceholder[] = "{}";

// A layer as a request names it. No float in it is NaN.
struct LayerSpec {
  std::string gate;  // empty unless the gate's packing is kSeparate
  std::string up;
  std::string down;
  int64_t first_expert = 0;
  int64_t expert_count = 0;  // 0 for a dense layer
  FeedForwardFormula formula;

  bool operator<(const LayerSpec& other) const;
};

// Matrices that fit together as a layer. It keeps them alive. Thread-safe.
class ResidentLayer {
 public:
  // Fails with an error that names the first matrix that is missing or does not fit.
  static absl::StatusOr<std::unique_ptr<ResidentLayer>> Resolve(const LayerSpec& spec,
                                                                WeightStore& weights,
                                                                const BackendInfo& backend);
  ~ResidentLayer() { FlushUsage(); }

  const LayerSource& source() const { return source_; }
  const std::string& digest() const { return digest_; }  // as qmm.proto defines it
  int64_t matrix_count() const { return std::ssize(matrices_); }

  // The back end's form of the layer, which the first call makes on `stream`.
  absl::StatusOr<const Layer*> Prepare(Stream& stream);
  // Whether its names still hold its matrices.
  bool IsCurrent(WeightStore& weights) const;

  // A call is counted once, here, and FlushUsage passes the count on to each matrix.
  Usage& usage() { return usage_; }
  void FlushUsage();

 private:
  ResidentLayer() = default;

  std::vector<WeightStore::Entry> matrices_;
  std::vector<Expert> experts_;
  LayerSource source_;
  std::string digest_;
  Usage usage_;
  std::mutex mutex_;
  std::unique_ptr<Layer> prepared_;  // guarded by mutex_; last, so that it goes before its weights
};

// Thread-safe.
class LayerCache {
 public:
  // Past this many matrices, the layers that were used least recently are dropped. A layer counts
  // as at least kLeastMatrices, for what the back end allocates for it.
  static constexpr int64_t kMaxMatrices = 1 << 18;
  static constexpr int64_t kLeastMatrices = 64;

  // Layers are freed on `reclaimer`.
  LayerCache(WeightStore& weights, const BackendInfo& backend, Executor& reclaimer)
      : weights_(weights), backend_(backend), reclaimer_(reclaimer) {}

  // The layer over the weights that its names hold now.
  absl::StatusOr<std::shared_ptr<ResidentLayer>> Find(const LayerSpec& spec);
  // Drops the layers whose weights were replaced or deleted, so that their memory is freed.
  void DropStale();
  // Brings the usage of every matrix up to date.
  void FlushUsage();

 private:
  struct Cached {
    std::shared_ptr<ResidentLayer> layer;
    uint64_t removals;  // the store's count when the layer was last known to be current
    uint64_t last_find;
  };
  using Layers = std::map<LayerSpec, Cached>;

  // Both need the lock. Revalidate erases a stale layer, and returns whether it was current.
  bool Revalidate(Layers::iterator cached);
  void Erase(Layers::iterator cached);

  WeightStore& weights_;
  const BackendInfo& backend_;
  Executor& reclaimer_;
  std::mutex mutex_;  // guards the rest
  Layers layers_;
  int64_t matrices_ = 0;
  uint64_t finds_ = 0;
  uint64_t swept_removals_ = 0;  // the store's count at which DropStale has nothing to check
};

}  // namespace qmm::server
