find_package(nlohmann_json CONFIG REQUIRED)

qmm_library(qmm_safetensors
  SOURCES file_kind.cc mapped_file.cc safetensors.cc
  DEPS qmm_formats absl::cleanup absl::statusor absl::strings nlohmann_json::nlohmann_json)

# gRPC depends on RE2 too. Debian's has no CMake package.
find_package(re2 CONFIG QUIET GLOBAL)
if(TARGET re2::re2)
  set(re2 re2::re2)
else()
  find_library(QMM_RE2_LIBRARY re2 REQUIRED)
  set(re2 ${QMM_RE2_LIBRARY})
endif()

qmm_library(qmm_checkpoint
  SOURCES checkpoint.cc layer.cc layouts.cc model_config.cc model_files.cc npy.cc output_file.cc
          safetensors_writer.cc
  DEPS qmm_safetensors ${re2})
