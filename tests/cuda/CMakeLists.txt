# These need no GPU. With one, `qmm-conformance --backend=cuda` tests the kernels.
qmm_test(cuda_test SOURCES layout_test.cc tiles_test.cc DEPS qmm_cuda_tiles)
