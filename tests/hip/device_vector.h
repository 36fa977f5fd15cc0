// Simulated device memory of an exact size, so that an access one byte outside it is a fault.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/gpu/runtime.h"

namespace qmm::test {

template <typename T>
class DeviceVector {
 public:
  // Filled with bytes of FF.
  explicit DeviceVector(size_t size)
      : buffer_(gpu::runtime::Allocate(Memory::kDevice, size * sizeof(T)).value()), size_(size) {}
  explicit DeviceVector(const std::vector<T>& values) : DeviceVector(values.size()) {
    std::copy(values.begin(), values.end(), data());
  }
  DeviceVector(const DeviceVector&) = delete;
  DeviceVector& operator=(const DeviceVector&) = delete;
  ~DeviceVector() { gpu::runtime::Free(buffer_); }

  T* data() const { return static_cast<T*>(buffer_.data); }
  Buffer buffer() const { return buffer_; }
  std::vector<T> ToHost() const { return {data(), data() + size_}; }

 private:
  Buffer buffer_;
  size_t size_;
};

}  // namespace qmm::test
