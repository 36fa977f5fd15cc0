cmake_minimum_required(VERSION 3.25)
project(qmm VERSION 0.1.0 DESCRIPTION "A gRPC service for quantized matmul" LANGUAGES C CXX)

option(QMM_BUILD_TESTS "Build the tests" ON)
option(QMM_WERROR "Treat warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(GNUInstallDirs)
include(QmmToolchain)
include(QmmTargets)

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)

add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(tests/bench)
add_subdirectory(deploy)
if(QMM_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(QmmPackage)
qmm_print_summary()
