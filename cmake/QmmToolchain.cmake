# Compiler settings that every target shares.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
# The kernels that gain from -O3 ask for it; elsewhere it only lengthens the build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(QMM_CCACHE ccache)
if(QMM_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without this setting, ccache stores no file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${QMM_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${QMM_CCACHE})
endif()

# Results are specified to the bit, so a multiply and an add fuse only where the source says so.
set(QMM_HOST_FLAGS -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
if(QMM_WERROR)
  list(APPEND QMM_HOST_FLAGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${QMM_HOST_FLAGS}>")

set(QMM_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
if(QMM_SANITIZE)
  set(flags -fsanitize=${QMM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
  add_link_options(-fsanitize=${QMM_SANITIZE})
endif()
