# A benchmark that kernels/tools/bench/cpu_peers.py runs. It is not installed.
add_executable(qmm-cpu-bandwidth
  main.cc one_token.cc plain_read.cc ${PROJECT_SOURCE_DIR}/kernels/tools/bench/operands.cc)
target_link_libraries(qmm-cpu-bandwidth PRIVATE
  qmm_bench_results qmm_command_line qmm_cpu qmm_plugin_loader absl::flags)
# The loops over the streams must be unrolled.
set_source_files_properties(plain_read.cc PROPERTIES COMPILE_OPTIONS -O3)
