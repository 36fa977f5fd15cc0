qmm_library(qmm_reference SOURCES host_matrix.cc quantize.cc gemm.cc DEPS qmm_formats)
