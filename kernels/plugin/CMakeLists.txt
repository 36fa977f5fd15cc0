add_library(qmm_backend_interface INTERFACE)
target_link_libraries(qmm_backend_interface INTERFACE
  qmm_formats absl::status absl::statusor absl::strings)
