qmm_library(qmm_base SOURCES copy_crew.cc host.cc utf8.cc DEPS absl::strings Threads::Threads)
set_target_properties(qmm_base PROPERTIES EXPORT_NAME base)
install(TARGETS qmm_base EXPORT qmm)

qmm_library(qmm_scratch_tally SOURCES scratch_tally.cc)

option(QMM_EXTERNAL_PLUGINS "Load plugins other than the built-in back ends" ON)
qmm_library(qmm_build_info SOURCES build_info.cc DEPS qmm_plugin)
target_compile_definitions(qmm_build_info PRIVATE
  QMM_EXTERNAL_PLUGINS=$<BOOL:${QMM_EXTERNAL_PLUGINS}>)

qmm_library(qmm_command_line SOURCES command_line.cc
  DEPS qmm_build_info absl::flags absl::flags_parse absl::flags_usage absl::statusor)
target_compile_options(qmm_command_line PRIVATE -O1)
