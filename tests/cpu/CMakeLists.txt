qmm_test(cpu_test
  SOURCES backend_test.cc gemm_test.cc host_test.cc thread_pool_test.cc tiling_test.cc
  DEPS qmm_cpu qmm_conformance_checks)
# So that backend_test.cc can count the back end's allocations, and fail them.
target_link_options(cpu_test PRIVATE LINKER:--wrap=posix_memalign,--wrap=_Znwm)

# The whole suite on each SIMD target, skipped where the processor lacks it. The thread counts
# differ so that the tilings do too, whatever the machine.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(targets avx512_bf16 avx512 avx2 ssse3)
  set(thread_counts 2 5 3 1)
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
