#include "tests/hip/sim/lds.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"

namespace qmm::sim {
namespace {

using gpu::device::kWaveSize;

constexpr int kBanks = 64;

// LDS serves a wave's read in passes. A 16-byte read takes four: lanes {0-3, 12-15, 20-27}, the
// rest of the first 32, and the same again. A narrower one is taken to go by halves of the wave.
int PassOf(int lane, int lane_bytes) {
  constexpr uint32_t kFirstPass = 0x0FF0F00F;
  return lane / 32 * 2 + (lane_bytes == 16 && (kFirstPass >> lane % 32 & 1) == 0);
}

// Aligned reads of one width overlap in all their banks or in none, so the first bank tells.
int CountConflicts(const std::array<int, kWaveSize>& offsets, int lane_bytes) {
  int words[4][kBanks][32];
  uint8_t depth[4][kBanks] = {};
  int cycles[4] = {1, 1, 1, 1};
  for (int lane = 0; lane < kWaveSize; ++lane) {
    const int pass = PassOf(lane, lane_bytes);
    const int word = offsets[lane] / 4;
    int* wanted = words[pass][word % kBanks];
    uint8_t& count = depth[pass][word % kBanks];
    if (std::find(wanted, wanted + count, word) != wanted + count) continue;
    wanted[count++] = word;
    cycles[pass] = std::max<int>(cycles[pass], count);
  }
  return cycles[0] + cycles[1] + cycles[2] + cycles[3] - 4;
}

absl::Status Race(const char* access, int offset, const char* earlier, int earlier_wave,
                  bool waited) {
  return absl::InternalError(absl::StrCat(
      "LDS race: ", access, " offset ", offset, " while a ", earlier, " by wave ", earlier_wave,
      " may be in flight: ", waited ? "no barrier follows its wait" : "no wait covers it"));
}

}  // namespace

void Lds::Queue::Wait(uint32_t in_flight) {
  if (issued > in_flight) waited = std::max(waited, issued - in_flight);
}

void* Lds::Allocate(size_t bytes) {
  if (memory_.empty()) {
    bytes_ = bytes;
    memory_.resize(bytes / sizeof(Row) + 1);
    cells_.resize(bytes / kCellBytes + 1);
  }
  return memory_.data();
}

int Lds::OffsetOf(const void* address, int bytes, int alignment) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory_.data());
  const bool valid = offset < bytes_ && offset + bytes <= bytes_ && (offset & (alignment - 1)) == 0;
  return valid ? static_cast<int>(offset) : -1;
}

absl::Status Lds::Load(int wave, const void* to, int lane_bytes) {
  const int start = OffsetOf(to, lane_bytes * kWaveSize, kCellBytes);
  if (start < 0) return absl::InternalError("a load into LDS is out of bounds or misaligned");
  const uint32_t number = ++loads_[wave].issued;
  for (int offset = start; offset < start + lane_bytes * kWaveSize; offset += kCellBytes) {
    Cell& cell = cells_[offset / kCellBytes];
    if (const Queue& loads = loads_[cell.loader]; !loads.Ended(cell.load, cell.loader == wave)) {
      return Race("refills", offset, "load", cell.loader, loads.Ended(cell.load, true));
    }
    for (; cell.readers != 0; cell.readers &= cell.readers - 1) {
      const int reader = std::countr_zero(cell.readers);
      if (const Queue& reads = reads_[reader]; !reads.Ended(cell.reads[reader], reader == wave)) {
        return Race("refills", offset, "read", reader, reads.Ended(cell.reads[reader], true));
      }
    }
    cell.load = number;
    cell.loader = wave;
  }
  return absl::OkStatus();
}

absl::Status Lds::Read(int wave, LaneAddresses from, int lane_bytes) {
  const uint32_t number = ++reads_[wave].issued;
  std::array<int, kWaveSize> offsets;
  for (int lane = 0; lane < kWaveSize; ++lane) {
    const int offset = offsets[lane] = OffsetOf(from[lane], lane_bytes, lane_bytes);
    if (offset < 0) return absl::InternalError("a read of LDS is out of bounds or misaligned");
    Cell& cell = cells_[offset / kCellBytes];
    if (cell.load == 0) {
      return absl::InternalError(
          absl::StrCat("LDS race: reads offset ", offset, " before anything is loaded there"));
    }
    if (const Queue& loads = loads_[cell.loader]; !loads.Ended(cell.load, cell.loader == wave)) {
      return Race("reads", offset, "load", cell.loader, loads.Ended(cell.load, true));
    }
    cell.readers |= 1 << wave;
    cell.reads[wave] = number;
  }
  bank_conflicts_ += CountConflicts(offsets, lane_bytes);
  return absl::OkStatus();
}

void Lds::Barrier() {
  for (Queue& queue : loads_) queue.shared = queue.waited;
  for (Queue& queue : reads_) queue.shared = queue.waited;
}

}  // namespace qmm::sim
