qmm_library(qmm_host SOURCES host.cc DEPS absl::strings)
