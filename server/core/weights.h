// From a caller's matrix to weights on the device, and the names that resident weights go by.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/plugin/backend.h"

namespace qmm::server {

inline constexpr int kMaxNameBytes = 256;

// A weight matrix in host memory that nobody changes meanwhile.
struct WeightsInput {
  const Matrix* matrix = nullptr;
  QuantizeOptions quantize;     // for a dense matrix
  Matrix* quantized = nullptr;  // where a dense matrix's codes and scales go
  const Matrix* bias = nullptr;
};

// What to check against limits before packing. Back ends pad weights to whole tiles, which
// multiplies the size of a very thin matrix.
int64_t PackedBytesEstimate(Format format, int64_t rows, int64_t cols);

// Refuses negative and infinite scales, and NaN ones unless `allow_nan`.
absl::Status CheckScales(const Matrix& quantized, bool allow_nan);

// Quantizes a dense matrix, refuses NaN and infinity, and describes what there is to pack.
absl::StatusOr<WeightsSource> PrepareWeights(Stream& stream, const WeightsInput& input);

struct ResidentWeights {
  std::string name;
  Format format = Format::kDense;
  int64_t rows = 0;
  int64_t cols = 0;
  bool has_bias = false;
  QuantizeOptions activations;
  std::string digest;
  std::shared_ptr<const Weights> packed;
};

// FAILED_PRECONDITION unless `wanted` is empty or the digest of the weights.
absl::Status CheckDigest(const ResidentWeights& weights, const std::string& wanted);

// Thread-safe. A call keeps the weights that it found, whatever becomes of their name.
class WeightStore {
 public:
  using Entry = std::shared_ptr<const ResidentWeights>;

  // Weights that are ready for their name, which has room for them for as long as this lives.
  struct Staged {
    Entry weights;
    bool replace = false;
    std::shared_ptr<void> room;
  };

  explicit WeightStore(int64_t max_bytes) : max_bytes_(max_bytes) {}

  // The checks of Put that need only a name and a size, for refusing an upload at its start.
  absl::Status CheckRoom(std::string_view name, int64_t bytes);
  // Changes nothing unless it succeeds. Putting the same content again is always fine.
  absl::StatusOr<Entry> Put(Stream& stream, const std::string& name, const WeightsInput& input,
                            const QuantizeOptions& activations, bool replace);
  // Put in two steps. Commit fails only without `replace`, if the name has been taken meanwhile.
  absl::StatusOr<Staged> Stage(Stream& stream, const std::string& name, const WeightsInput& input,
                               const QuantizeOptions& activations, bool replace);
  absl::StatusOr<Entry> Commit(const Staged& staged);

  absl::StatusOr<Entry> Find(std::string_view name);
  absl::Status Delete(std::string_view name);
  std::vector<Entry> List();  // by name

  int64_t bytes();
  int64_t count();
  int64_t max_bytes() const { return max_bytes_; }

 private:
  // These need the lock. The first returns what is there if it has this digest, else null.
  absl::StatusOr<Entry> FindSame(const ResidentWeights& weights, bool replace) const;
  int64_t BytesOf(std::string_view name) const;
  absl::Status CheckBytes(std::string_view name, int64_t bytes) const;
  std::shared_ptr<void> Reserve(const ResidentWeights& weights);

  const int64_t max_bytes_;
  std::mutex mutex_;  // guards the rest
  std::map<std::string, Entry, std::less<>> entries_;
  int64_t bytes_ = 0;
  std::map<std::string, std::multiset<int64_t>> staged_bytes_;  // by name
};

}  // namespace qmm::server
