# The kinds of target that the project is made of. Each takes SOURCES and DEPS.

# Programs find the built-in back ends here, relative to their own folder's parent.
set(QMM_BACKEND_DIR lib/qmm)

# A static library whose headers are included by their path from the project's root.
function(qmm_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_library(${name} STATIC ${arg_SOURCES})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(${name} PUBLIC ${arg_DEPS})
endfunction()

# An installed program.
function(qmm_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${arg_DEPS})
  install(TARGETS ${name})
endfunction()

# The target qmm_backend_<name>, which --backend=<name> loads. TEST_ONLY keeps it out of installs.
function(qmm_backend name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "TEST_ONLY" "" "SOURCES;DEPS")
  set(target qmm_backend_${name})
  add_library(${target} MODULE ${arg_SOURCES})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE ${arg_DEPS})
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${QMM_BACKEND_DIR})
  if(NOT arg_TEST_ONLY)
    install(TARGETS ${target} DESTINATION ${QMM_BACKEND_DIR})
  endif()
endfunction()

# A GoogleTest program that CTest runs as one test. Its own sources are not optimized, which halves
# their build time; NEEDS lists the programs and back ends that it starts or loads.
function(qmm_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPS;NEEDS")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${arg_DEPS} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O0)
  target_compile_definitions(${name} PRIVATE
    QMM_SOURCE_DIR="${PROJECT_SOURCE_DIR}" QMM_BINARY_DIR="${PROJECT_BINARY_DIR}")
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(arg_NEEDS)
    add_dependencies(${name} ${arg_NEEDS})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  set_property(GLOBAL APPEND PROPERTY QMM_TESTS ${name})
endfunction()

# Adds a line to the summary that ends the configure step: what is built, or why it is not.
function(qmm_summarize part outcome)
  set_property(GLOBAL APPEND_STRING PROPERTY QMM_SUMMARY "\n     ${part}: ${outcome}")
endfunction()

function(qmm_print_summary)
  get_property(summary GLOBAL PROPERTY QMM_SUMMARY)
  message(STATUS "qmm ${PROJECT_VERSION}, ${CMAKE_BUILD_TYPE}${summary}")
endfunction()
