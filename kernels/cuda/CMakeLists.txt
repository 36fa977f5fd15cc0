set(QMM_CUDA AUTO CACHE STRING "Build the cuda back end: AUTO, ON or OFF")

# Says why the back end is left out, which is an error if it was asked for.
macro(leave_out reason)
  if(QMM_CUDA STREQUAL ON)
    message(FATAL_ERROR "QMM_CUDA is ON, but ${reason}")
  endif()
  qmm_summarize("cuda back end" "not built: ${reason}")
  return()
endmacro()

# Tile choice and the weights' layout need no CUDA, so they are tested everywhere.
qmm_library(qmm_cuda_tiles SOURCES sm80/tiles.cc sm90/fold.cc sm90/tiles.cc
  DEPS qmm_backend_interface)

if(NOT QMM_CUDA)
  leave_out("QMM_CUDA is OFF")
endif()
find_package(CUDAToolkit QUIET GLOBAL)
if(NOT CUDAToolkit_NVCC_EXECUTABLE)
  leave_out("nvcc was not found; put it on PATH or set CUDAToolkit_ROOT")
elseif(CUDAToolkit_VERSION VERSION_LESS 12.8)
  leave_out("it needs CUDA 12.8 or later, and ${CUDAToolkit_NVCC_EXECUTABLE} is ${CUDAToolkit_VERSION}")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # older CMake does not know 90a
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which is when CMake learned that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# Ampere, Ada and Hopper run machine code, and later GPUs the PTX. The driver compiles a file's
# PTX when one of its kernels is first launched on a GPU for which the file has no machine code.
set(sm80_kernels sm80/gemm.cu sm80/pack.cu ${QMM_GPU_KERNELS})
set(sm90_kernels
  sm90/folded_gemm.cu sm90/fp8_gemm.cu sm90/grouped_gemm.cu sm90/mixed_gemm.cu sm90/pack.cu
  ${QMM_GPU_KERNELS})
set_property(SOURCE ${sm80_kernels} APPEND PROPERTY
  COMPILE_OPTIONS -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
set_property(SOURCE ${sm90_kernels} APPEND PROPERTY
  COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)

add_library(qmm_cuda_kernels OBJECT ${sm90_kernels} ${sm80_kernels})
target_link_libraries(qmm_cuda_kernels PRIVATE qmm_backend_interface)
target_compile_definitions(qmm_cuda_kernels PRIVATE QMM_DEVICE_HEADER="kernels/cuda/device.cuh")
target_compile_options(qmm_cuda_kernels PRIVATE
  --expt-relaxed-constexpr -fmad=false $<$<BOOL:${QMM_WERROR}>:-Werror=all-warnings>)
set_target_properties(qmm_cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)

qmm_backend(cuda
  SOURCES backend.cc launch.cc runtime.cc sm80/architecture.cc sm90/architecture.cc
    $<TARGET_OBJECTS:qmm_cuda_kernels>
  DEPS qmm_cuda_tiles qmm_gpu_host qmm_plugin_export CUDA::cudart_static)
qmm_summarize("cuda back end" "sm_90a, sm_80 and compute_80 PTX, with CUDA ${CUDAToolkit_VERSION}")
