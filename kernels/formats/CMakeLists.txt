add_library(qmm_formats INTERFACE)
target_include_directories(qmm_formats INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(qmm_formats INTERFACE cxx_std_20)
set_target_properties(qmm_formats PROPERTIES EXPORT_NAME formats)
install(TARGETS qmm_formats EXPORT qmm)
install(DIRECTORY include/ TYPE INCLUDE)
