#include "server/store/regions.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <cerrno>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/base/synchronized.h"

namespace qmm::server {
namespace {

// A GPU driver packs smaller allocations into blocks of this size, and an IPC handle opens the
// whole block. Host regions are counted in the same units, which bounds their descriptors.
constexpr int64_t kGranule = int64_t{2} << 20;

}  // namespace

absl::StatusOr<std::string> RandomHandle() {
  std::string bytes(kRegionHandleBytes / 2, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) return absl::ErrnoToStatus(errno, "getentropy");
  return absl::BytesToHexString(bytes);
}

Region::Region(Backend& backend, int64_t size, Quota::Share share)
    : backend_(backend), size_(size), share_(std::move(share)) {}

Region::~Region() {
  if (buffer_.memory == Memory::kDevice) backend_.Free(buffer_);
  if (buffer_.memory == Memory::kPinned) backend_.Unpin(buffer_.data);
  if (mapped_bytes_ > 0) munmap(buffer_.data, mapped_bytes_);
  if (fd_ >= 0) close(fd_);
}

absl::Status Region::MapHost(int64_t bytes, bool populate) {
  fd_ = memfd_create("qmm-region", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd_ < 0 || ftruncate(fd_, bytes) != 0 ||
      fcntl(fd_, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, "creating shared memory");
  }
  const int flags = MAP_SHARED | (populate ? MAP_POPULATE : 0);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd_, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "mapping shared memory");
  buffer_.data = data;
  mapped_bytes_ = bytes;
  QMM_RETURN_IF_ERROR(backend_.Pin(data, bytes));
  buffer_.memory = Memory::kPinned;
  return absl::OkStatus();
}

absl::Status Region::AllocateDevice(Stream& stream, int64_t bytes) {
  QMM_ASSIGN_OR_RETURN(buffer_, backend_.Allocate(Memory::kDevice, bytes));
  QMM_ASSIGN_OR_RETURN(ipc_handle_, backend_.ExportDeviceMemory(buffer_.data));
  // It may hold what another caller left there.
  std::vector<char> zeros(kGranule);
  absl::Status status;
  for (int64_t offset = 0; offset < bytes && status.ok(); offset += kGranule) {
    const Buffer to{static_cast<char*>(buffer_.data) + offset, Memory::kDevice};
    status = stream.Copy(to, offset == 0 ? Buffer{zeros.data()} : buffer_, kGranule);
  }
  return Synchronized(stream, status);
}

absl::StatusOr<std::shared_ptr<Region>> RegionTable::Open(Memory memory, uint64_t size,
                                                          bool populate) {
  Quota::Share share;
  if (std::cmp_less_equal(size, quota_.limit())) share = quota_.Take(RoundUp(size, kGranule));
  if (!share) {
    return absl::ResourceExhaustedError(
        absl::StrCat("size: ", size, " bytes, rounded up to 2 MiB, are more than the ",
                     quota_.limit() - quota_.used(), " left of --max_region_bytes"));
  }
  std::unique_ptr<Region> region(new Region(backend_, size, std::move(share)));
  QMM_ASSIGN_OR_RETURN(region->handle_, RandomHandle());
  if (memory == Memory::kDevice) {
    const std::lock_guard lock(stream_mutex_);
    if (!stream_) {
      QMM_ASSIGN_OR_RETURN(stream_, backend_.CreateStream());
    }
    QMM_RETURN_IF_ERROR(region->AllocateDevice(*stream_, RoundUp(size, kGranule)));
  } else {
    QMM_RETURN_IF_ERROR(region->MapHost(RoundUp(size, getpagesize()), populate));
  }
  const std::string handle = region->handle();
  const std::lock_guard lock(mutex_);
  return regions_[handle] = reclaimer_.Adopt(std::move(region));
}

void RegionTable::Remove(const std::string& handle) {
  const std::lock_guard lock(mutex_);
  regions_.erase(handle);
  ++removals_;
}

std::shared_ptr<Region> RegionTable::Find(std::string_view handle) {
  const std::lock_guard lock(mutex_);
  const auto found = regions_.find(handle);
  return found == regions_.end() ? nullptr : found->second;
}

}  // namespace qmm::server
