#include "kernels/checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace qmm::checkpoint {

absl::StatusOr<MappedFile> MappedFile::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const int error = errno;
    struct stat link = {};
    const bool dangling = error == ENOENT && lstat(path.c_str(), &link) == 0;
    return absl::ErrnoToStatus(error, dangling ? path + ": a broken symbolic link" : path);
  }
  const absl::Cleanup closer = [descriptor] { close(descriptor); };

  struct stat info = {};
  if (fstat(descriptor, &info) != 0) return absl::ErrnoToStatus(errno, path);
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, S_ISDIR(info.st_mode) ? ": a folder" : ": a pipe or device",
                     ", where a regular file was expected"));
  }

  MappedFile file;
  file.size_ = info.st_size;
  if (file.size_ == 0) return file;
  void* data = mmap(nullptr, file.size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, path);
  file.data_.reset(static_cast<uint8_t*>(data),
                   [size = file.size_](uint8_t* start) { munmap(start, size); });
  return file;
}

void MappedFile::Evict() const {
  if (data_) madvise(data_.get(), size_, MADV_DONTNEED);
}

absl::Status InContext(const std::string& context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

std::string Quoted(std::string_view name) {
  constexpr size_t kLongest = 200;
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(std::string(name.substr(0, kLongest))),
                      name.size() > kLongest ? "...'" : "'");
}

}  // namespace qmm::checkpoint
