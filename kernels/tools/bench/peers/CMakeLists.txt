# Each peer whose library is found becomes a module that qmm-bench loads on demand.
set(built "")

function(qmm_peer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS;INCLUDES;DEFINES")
  set(target qmm_peer_${name})
  add_library(${target} MODULE ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE qmm_backend_interface ${arg_DEPS})
  target_include_directories(${target} SYSTEM PRIVATE ${arg_INCLUDES})
  target_compile_definitions(${target} PRIVATE ${arg_DEFINES})
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} CXX_VISIBILITY_PRESET hidden CUDA_ARCHITECTURES "80;90-real"
    INSTALL_RPATH_USE_LINK_PATH ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${peer_dir})
  add_dependencies(qmm-bench ${target})
  install(TARGETS ${target} DESTINATION ${peer_dir} COMPONENT peers)
  set(built ${built} ${name} PARENT_SCOPE)
endfunction()

# The same, for a library known by its name and one of its headers.
macro(qmm_peer_if_found name library header)
  set(hints HINTS ${ROCM_PATH} ENV ROCM_PATH /opt/rocm ${QMM_HIP_INCLUDE_DIR}/..)
  find_library(QMM_${library}_LIBRARY ${library} ${hints} PATH_SUFFIXES lib)
  find_path(QMM_${library}_INCLUDE ${header} ${hints} PATH_SUFFIXES include openblas)
  if(QMM_${library}_LIBRARY AND QMM_${library}_INCLUDE)
    qmm_peer(${name} ${ARGN} DEPS ${QMM_${library}_LIBRARY} INCLUDES ${QMM_${library}_INCLUDE})
  endif()
endmacro()

qmm_peer_if_found(openblas openblas openblas_config.h SOURCES openblas.cc)
qmm_peer_if_found(onednn dnnl oneapi/dnnl/dnnl.hpp SOURCES onednn.cc)

if(TARGET qmm_backend_hip)
  qmm_peer_if_found(hip amdhip64 hip/hip_runtime_api.h
    SOURCES gpu_runtime.cc DEFINES __HIP_PLATFORM_AMD__)
  qmm_peer_if_found(hipblaslt hipblaslt hipblaslt/hipblaslt.h
    SOURCES blas_lt.cc DEFINES __HIP_PLATFORM_AMD__ DEPS ${QMM_amdhip64_LIBRARY})
endif()

if(TARGET qmm_backend_cuda)
  find_package(CUDAToolkit QUIET REQUIRED)
  enable_language(CUDA)
  qmm_peer(cuda SOURCES gpu_runtime.cc copy_kernel.cu DEPS CUDA::cudart_static)
  set_target_properties(qmm_peer_cuda PROPERTIES CUDA_STANDARD 17)
  # Row scales came to cuBLASLt in 12.9.
  if(TARGET CUDA::cublasLt AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
    qmm_peer(cublaslt SOURCES blas_lt.cc DEPS CUDA::cublasLt CUDA::cudart_static)
  endif()
endif()

list(JOIN built ", " built)
if(NOT built)
  set(built "none found")
endif()
qmm_summarize("qmm-bench peers" "${built}")
