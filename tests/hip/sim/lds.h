// A workgroup's LDS, and the rules for using it.
//
// A load into LDS may land, and a read may happen, at any time between its issue and the wait that
// covers it; and another wave knows of that wait only after a barrier. Rather than try timings,
// this checks that every two conflicting accesses are ordered under all of them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/hip/types.h"

namespace qmm::sim {

inline constexpr int kMaxWaves = 16;

using LaneAddresses = std::span<const void* const, gpu::device::kWaveSize>;

class Lds {
 public:
  // For a new workgroup.
  void Reset() { *this = Lds(); }
  // Every lane asks for the same bytes, and gets the same memory.
  void* Allocate(size_t bytes);

  // Account for one instruction. The caller moves the bytes.
  absl::Status Load(int wave, const void* to, int lane_bytes);
  absl::Status Read(int wave, LaneAddresses from, int lane_bytes);

  void WaitForLoads(int wave, uint32_t in_flight) { loads_[wave].Wait(in_flight); }
  void WaitForReads(int wave, uint32_t in_flight) { reads_[wave].Wait(in_flight); }
  void Barrier();
  bool HasLoadsInFlight(int wave) const { return loads_[wave].waited < loads_[wave].issued; }

  // The cycles that reads have lost to two lanes wanting different words of one bank.
  int64_t bank_conflicts() const { return bank_conflicts_; }

 private:
  static constexpr int kCellBytes = 16;

  // A wave's loads or its reads, which are numbered from 1 and end in order.
  struct Queue {
    void Wait(uint32_t in_flight);
    bool Ended(uint32_t number, bool own_wave) const {
      return number <= (own_wave ? waited : shared);
    }

    uint32_t issued = 0;
    uint32_t waited = 0;  // what the wave itself knows to have ended
    uint32_t shared = 0;  // what it knew at the last barrier
  };

  // The last load into 16 bytes, and each wave's last read of them since.
  struct Cell {
    uint32_t load = 0;
    uint16_t loader = 0;
    uint16_t readers = 0;  // a bit for each wave
    std::array<uint32_t, kMaxWaves> reads;
  };

  struct alignas(256) Row {
    std::byte banks[256];
  };

  // The offset, or -1 unless the bytes are within the allocation and aligned.
  int OffsetOf(const void* address, int bytes, int alignment) const;

  std::vector<Row> memory_;
  size_t bytes_ = 0;
  std::vector<Cell> cells_;
  std::array<Queue, kMaxWaves> loads_;
  std::array<Queue, kMaxWaves> reads_;
  int64_t bank_conflicts_ = 0;
};

}  // namespace qmm::sim
