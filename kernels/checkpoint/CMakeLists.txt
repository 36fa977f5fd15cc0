find_package(nlohmann_json CONFIG REQUIRED)

qmm_library(qmm_safetensors
  SOURCES file_kind.cc mapped_file.cc safetensors.cc
  DEPS qmm_formats absl::cleanup absl::statusor absl::strings nlohmann_json::nlohmann_json)
