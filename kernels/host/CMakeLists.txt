qmm_library(qmm_host SOURCES host.cc DEPS absl::strings)
set_target_properties(qmm_host PROPERTIES EXPORT_NAME host)
install(TARGETS qmm_host EXPORT qmm)
