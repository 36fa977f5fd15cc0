# These need no GPU. With one, `qmm-conformance --backend=cuda` tests the kernels.
qmm_test(cuda_test
  SOURCES divisor_test.cc fold_test.cc layout_test.cc sm80_layout_test.cc sm80_tiles_test.cc
    tiles_test.cc
  DEPS qmm_cuda_tiles qmm_reference)

if(TARGET qmm_backend_cuda)
  add_test(NAME cuda_refuses_an_unknown_architecture
    COMMAND qmm-conformance --backend=cuda --plugin_arg=cuda.architecture=sm70)
  set_tests_properties(cuda_refuses_an_unknown_architecture PROPERTIES
    PASS_REGULAR_EXPRESSION "architecture is 'sm70'. expected sm80 or sm90")
endif()
