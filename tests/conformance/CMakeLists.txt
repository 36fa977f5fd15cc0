set(vectors ${PROJECT_SOURCE_DIR}/tests/vectors/quantize.safetensors)
set_source_files_properties(vectors.cc PROPERTIES
  COMPILE_DEFINITIONS QMM_VECTORS_FILE="${vectors}" OBJECT_DEPENDS ${vectors})

# The loops are here, and optimized. The tests only list cases, so they are built quickly instead.
qmm_library(qmm_conformance_checks
  SOURCES compare.cc data.cc gemm_check.cc placed.cc quantize_check.cc
  DEPS qmm_plugin_loader qmm_reference absl::str_format)

qmm_program(qmm-conformance
  SOURCES batch_test.cc gemm_test.cc hard_cases_test.cc main.cc memory_test.cc quantize_test.cc
    vectors.cc
  DEPS qmm_conformance_checks qmm_safetensors absl::cleanup GTest::gtest)
target_compile_options(qmm-conformance PRIVATE -O0)

# Runs the suite on a built-in BACKEND as the CTest test NAME. SIZE is small, normal (the default)
# or large, ARGS are NAME.KEY=VALUE settings, and FLAGS go to the program as they are.
function(qmm_conformance_test)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "NAME;BACKEND;SIZE" "ARGS;FLAGS")
  list(TRANSFORM arg_ARGS PREPEND --plugin_arg=)
  if(NOT arg_SIZE)
    set(arg_SIZE normal)
  endif()
  add_test(NAME ${arg_NAME} COMMAND qmm-conformance
    --backend=${arg_BACKEND} --size=${arg_SIZE} --gtest_brief=1 ${arg_ARGS} ${arg_FLAGS})
  set_tests_properties(${arg_NAME} PROPERTIES TIMEOUT 900)
endfunction()

qmm_conformance_test(NAME conformance_reference BACKEND reference SIZE small)
