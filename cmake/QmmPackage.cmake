# What `cmake --install` adds for `find_package(qmm)`. The plugin headers are an export set of their
# own, so that a plugin's author needs none of the client's libraries.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/qmm)
install(EXPORT qmm NAMESPACE qmm:: FILE qmmClientTargets.cmake DESTINATION ${package_dir})
install(EXPORT qmm_plugin NAMESPACE qmm:: FILE qmmPluginTargets.cmake DESTINATION ${package_dir})

write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/qmmConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/qmmConfigVersion.cmake DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/qmmConfig.cmake.in RENAME qmmConfig.cmake
  DESTINATION ${package_dir})
