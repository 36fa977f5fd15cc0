# A project outside qmm's tree, which install_test.py builds against an installed prefix.
cmake_minimum_required(VERSION 3.25)
project(qmm_consumer LANGUAGES CXX)

find_package(qmm 0.1 REQUIRED)

add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE qmm::client)
