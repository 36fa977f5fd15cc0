cmake_minimum_required(VERSION 3.16)
project(qmm_example_plugins LANGUAGES C)

find_package(qmm REQUIRED COMPONENTS plugin)

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_VISIBILITY_PRESET hidden)
# qmm specifies results to the bit, so the compiler must not fuse a multiply and an add.
add_compile_options(-O2 -ffp-contract=off)

add_library(example MODULE backend.c)
target_link_libraries(example PRIVATE qmm::plugin m)

add_library(swiglu MODULE swiglu.c)
target_link_libraries(swiglu PRIVATE qmm::plugin m)
