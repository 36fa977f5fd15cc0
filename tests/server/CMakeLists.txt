include(${PROJECT_SOURCE_DIR}/tests/contract/ContractTest.cmake)

qmm_library(qmm_server_process SOURCES server_process.cc DEPS absl::statusor)
target_compile_definitions(qmm_server_process PRIVATE
  QMM_SERVER_PROGRAM="$<TARGET_FILE:qmm-server>")
add_dependencies(qmm_server_process qmm-server)
