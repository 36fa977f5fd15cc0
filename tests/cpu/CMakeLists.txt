# The AMX kernels on a software model of the tile instructions. Linked ahead of qmm_cpu, this object
# takes the place of that library's own, and gives any processor with AVX512_BF16 an amx target.
add_library(qmm_amx_model OBJECT ${PROJECT_SOURCE_DIR}/kernels/cpu/amx.cc)
target_include_directories(qmm_amx_model BEFORE PRIVATE model)
target_link_libraries(qmm_amx_model PUBLIC qmm_cpu)
set_target_properties(qmm_amx_model PROPERTIES CXX_VISIBILITY_PRESET hidden)
qmm_backend(amx_model TEST_ONLY SOURCES amx_model_plugin.cc DEPS qmm_amx_model qmm_plugin_export)

qmm_test(cpu_test
  SOURCES backend_test.cc feed_forward_test.cc gemm_test.cc host_test.cc thread_pool_test.cc
    tiling_test.cc
  DEPS qmm_amx_model qmm_conformance_checks)
# So that backend_test.cc can count the back end's allocations, and fail them.
target_link_options(cpu_test PRIVATE LINKER:--wrap=posix_memalign,--wrap=_Znwm)

# The whole suite on each SIMD target, skipped where the processor lacks it. The thread counts
# differ so that the tilings do too, whatever the machine.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(targets amx avx512_bf16 avx512 avx2 ssse3)
  set(thread_counts 4 2 5 3 1)
else()
  set(targets baseline)
  set(thread_counts 3)
endif()
foreach(simd threads IN ZIP_LISTS targets thread_counts)
  qmm_conformance_test(NAME conformance_cpu_${simd} BACKEND cpu
    ARGS cpu.simd=${simd} cpu.threads=${threads})
  set_tests_properties(conformance_cpu_${simd} PROPERTIES
    SKIP_REGULAR_EXPRESSION "this processor runs")
endforeach()
qmm_conformance_test(NAME conformance_cpu_amx_model BACKEND amx_model
  ARGS amx_model.simd=amx amx_model.threads=3)
set_tests_properties(conformance_cpu_amx_model PROPERTIES
  SKIP_REGULAR_EXPRESSION "this processor runs")

add_subdirectory(bandwidth)
