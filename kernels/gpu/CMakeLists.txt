# The host code. It leaves runtime.h and the kernels for each back end to define.
qmm_library(qmm_gpu_host
  SOURCES backend.cc batch_gemm.cc feed_forward.cc layer.cc memory.cc row_launcher.cc stream.cc
    weights.cc workspace.cc
  DEPS qmm_backend_interface qmm_reference qmm_scratch_tally)

# Each back end compiles these with its own compiler and QMM_DEVICE_HEADER.
set(kernels amax.cu convert.cu dequantize.cu quantize.cu routing.cu stage_rows.cu swizzle.cu)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(QMM_GPU_KERNELS ${kernels} CACHE INTERNAL "The kernels that CUDA and HIP share")
