# Most of the time that a typical file takes to compile goes on other projects' headers, so groups of
# targets share them precompiled. Each file must still include what it uses, which clang-tidy checks.
# -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON turns this off.

# A unity build has too few files to gain. Only GCC falls back to the text where macros differ.
if(CMAKE_UNITY_BUILD OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  return()
endif()

# The TARGETS must all be libraries or all be programs. A precompiled header can carry its compile
# options into a file, so a target or a file whose options are not the first target's does without.
function(qmm_precompile name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;DEPS;TARGETS")
  set(owner qmm_precompiled_${name})
  set(main ${PROJECT_BINARY_DIR}/${owner}.cc)
  file(CONFIGURE OUTPUT ${main} CONTENT "int main() {}")
  list(GET arg_TARGETS 0 first)
  get_target_property(type ${first} TYPE)
  get_target_property(options ${first} COMPILE_OPTIONS)
  if(type STREQUAL EXECUTABLE)
    add_executable(${owner} EXCLUDE_FROM_ALL ${main})
  else()
    add_library(${owner} STATIC EXCLUDE_FROM_ALL ${main})
  endif()
  set_target_properties(${owner} PROPERTIES
    COMPILE_OPTIONS "${options}" RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_link_libraries(${owner} PRIVATE absl::statusor ${arg_DEPS})
  target_precompile_headers(${owner} PRIVATE ${arg_HEADERS})

  foreach(target IN LISTS arg_TARGETS)
    get_target_property(own ${target} COMPILE_OPTIONS)
    if(NOT own STREQUAL options)
      continue()
    endif()
    target_precompile_headers(${target} REUSE_FROM ${owner})
    set_target_properties(${target} PROPERTIES PCH_WARN_INVALID OFF)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
      get_source_file_property(own ${source} DIRECTORY ${folder} COMPILE_OPTIONS)
      if(own)
        set_source_files_properties(${source} DIRECTORY ${folder} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
      endif()
    endforeach()
  endforeach()
endfunction()

set(common <algorithm> <atomic> <chrono> <cmath> <condition_variable> <deque> <filesystem> <fstream>
  <functional> <map> <memory> <mutex> <optional> <random> <set> <span> <string> <thread> <vector>
  <absl/status/statusor.h> <absl/strings/str_cat.h> <absl/strings/str_format.h>
  <absl/strings/str_join.h> <absl/strings/str_split.h> <absl/time/time.h>)

set(libraries qmm_checkpoint qmm_gpu_host qmm_hip_host qmm_loadgen_checks qmm_plugin_loader
  qmm_safetensors qmm_server_core qmm_server_telemetry)
if(QMM_BUILD_TESTS)
  list(APPEND libraries qmm_conformance_checks)
  get_property(tests GLOBAL PROPERTY QMM_TESTS)
  qmm_precompile(googletest HEADERS ${common} <gmock/gmock.h> DEPS GTest::gmock
    TARGETS ${tests} qmm-conformance)
endif()
qmm_precompile(common HEADERS ${common} TARGETS ${libraries})
qmm_precompile(unoptimized HEADERS ${common} TARGETS qmm_cli)

# This generated header includes all that ours does, in every release of protobuf.
set(protobuf <google/protobuf/struct.pb.h>)
qmm_precompile(protobuf HEADERS ${common} ${protobuf} DEPS protobuf::libprotobuf
  TARGETS qmm_codec qmm_server_api qmm_server_channel)
qmm_precompile(grpc HEADERS ${common} ${protobuf} <grpcpp/grpcpp.h> DEPS gRPC::grpc++
  TARGETS qmm_client qmm_server_grpc)
