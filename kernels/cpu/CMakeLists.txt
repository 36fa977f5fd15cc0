find_package(hwy 1.0.3 CONFIG REQUIRED)

qmm_library(qmm_cpu
  SOURCES aligned_buffer.cc amx.cc backend.cc feed_forward.cc gemm.cc grouped_product.cc kernels.cc
          multiplier.cc operands.cc patch_quantizer.cc pieces.cc quantize.cc signal.cc tasks.cc
          thread_pool.cc tiling.cc weight_memory.cc weights.cc wide_range.cc
  DEPS qmm_backend_interface qmm_base qmm_reference qmm_scratch_tally absl::function_ref hwy::hwy
       Threads::Threads)
set_target_properties(qmm_cpu PROPERTIES CXX_VISIBILITY_PRESET hidden)
# Sums stay in registers only once the loops over a tile are unrolled. Under sanitizers nothing
# would, and the unrolled code is slow to instrument.
if(QMM_SANITIZE)
  set_source_files_properties(amx.cc kernels.cc PROPERTIES COMPILE_OPTIONS -O1)
else()
  set_source_files_properties(amx.cc kernels.cc weights.cc wide_range.cc PROPERTIES
    COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)
endif()

qmm_backend(cpu SOURCES plugin.cc DEPS qmm_cpu qmm_plugin_export)
qmm_summarize("cpu back end" "built, with Highway ${hwy_VERSION}")
