// Memory that the server shares with callers on the same host.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/plugin/backend.h"
#include "server/base/executor.h"
#include "server/base/quota.h"

namespace qmm::server {

inline constexpr int kRegionHandleBytes = 32;

// The server owns the memory, and a host region's size is sealed, so nothing that a client does can
// take it away from a running call.
class Region {
 public:
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  const std::string& handle() const { return handle_; }
  int64_t size() const { return size_; }
  Buffer buffer() const { return buffer_; }
  int fd() const { return fd_; }                                 // of a host region, else -1
  const std::string& ipc_handle() const { return ipc_handle_; }  // of a device region

 private:
  friend class RegionTable;

  Region(Backend& backend, int64_t size, Quota::Share share);
  absl::Status MapHost(int64_t bytes, bool populate);
  absl::Status AllocateDevice(Stream& stream, int64_t bytes);

  Backend& backend_;
  const int64_t size_;
  const Quota::Share share_;
  std::string handle_;
  Buffer buffer_;
  int64_t mapped_bytes_ = 0;
  int fd_ = -1;
  std::string ipc_handle_;
};

// Thread-safe; outlives its regions.
class RegionTable {
 public:
  // Regions are freed on `reclaimer`.
  RegionTable(Backend& backend, Executor& reclaimer, int64_t max_bytes)
      : backend_(backend), reclaimer_(reclaimer), quota_(max_bytes) {}

  // Adds a region of zeros in kPinned or kDevice memory. It may wait for the device. With
  // `populate`, host pages are allocated now and not by the first calls that touch them.
  absl::StatusOr<std::shared_ptr<Region>> Open(Memory memory, uint64_t size, bool populate = true);
  // The memory goes when the calls that found the region have finished.
  void Remove(const std::string& handle);
  // Null if there is none.
  std::shared_ptr<Region> Find(std::string_view handle);

  // Grows whenever a region is removed, so that caches know when to look again.
  uint64_t removals() const { return removals_; }
  const Quota& quota() const { return quota_; }

 private:
  Backend& backend_;
  Executor& reclaimer_;
  Quota quota_;
  std::atomic<uint64_t> removals_ = 0;
  std::mutex stream_mutex_;
  std::unique_ptr<Stream> stream_;  // clears device regions; made for the first one
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Region>, std::less<>> regions_;  // guarded by mutex_
};

// kRegionHandleBytes hex digits from the kernel's random source.
absl::StatusOr<std::string> RandomHandle();

}  // namespace qmm::server
