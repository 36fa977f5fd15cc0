// Small files in memory, and a folder to put them in.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace qmm::checkpoint {

inline std::string Safetensors(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
}

inline std::string Npy(const std::string& type, const std::string& order, const std::string& shape,
                       const std::string& data) {
  const std::string header =
      "{'descr': " + type + ", 'fortran_order': " + order + ", 'shape': " + shape + ", }\n";
  const std::string size = {static_cast<char>(header.size()), 0};
  return std::string("\x93NUMPY\x01\x00", 8) + size + header + data;
}

class InFolder : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string folder_ = testing::TempDir() + "qmm-XXXXXX";
};

}  // namespace qmm::checkpoint
