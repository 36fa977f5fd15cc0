// One sending of a call: where its tensors and results go, and what it must keep alive meanwhile.
#pragma once

#include <string>
#include <vector>

#include "client/src/reply_reader.h"
#include "client/src/request_writer.h"
#include "client/src/session.h"

namespace qmm::client {

// Readies a request to be sent after its caller has moved on: borrowed inputs are copied, and
// large private ones move to shared memory where that is the faster path.
absl::Status TakeInputs(Session& session, Request& request, Transport transport,
                        absl::Time deadline);

class Attempt final : public RequestWriter {
 public:
  Attempt(Session& session, absl::Time deadline) : session_(session), deadline_(deadline) {}

  // After Write: whether its message can be sent.
  const absl::Status& status() const { return status_; }
  const std::vector<OutputSlot>& outputs() const { return outputs_; }

  // Keeps the memory that the server may yet write to from being used again.
  void Abandon() const;

  // Whether a region that it named has gone, as they do when the server restarts.
  bool LostRegion() const;

  // Whether it may have failed over weights that the server lacks, or that have changed.
  bool MayRepair(const absl::Status& failure) const;
  // Restores them or learns their new shape. `helped` is whether another attempt could do better.
  Outcome Repair(const Outcome& failure, bool& helped) const;

 private:
  Placed PlaceInput(const Bytes& bytes) override;
  Bytes PlaceOutput(const Bytes& given, const Bytes& source, size_t size) override;
  bool InRegion(const Bytes& bytes) const override { return session_.regions.Reaches(bytes); }
  std::string DigestOf(const WeightsRef& weights) override;
  int64_t RowsOf(const WeightsRef& weights) override;

  Session& session_;
  const absl::Time deadline_;
  absl::Status status_;
  std::vector<Bytes> slices_;  // all that it named
  std::vector<OutputSlot> outputs_;
  std::vector<WeightsRef> own_weights_;  // with the digests that the client filled in
  std::vector<std::pair<std::string, int64_t>> assumed_rows_;
};

}  // namespace qmm::client
