# What `cpack` makes: an archive, and a Debian package where dpkg can work out its dependencies.
install(DIRECTORY grafana prometheus DESTINATION ${CMAKE_INSTALL_DATADIR}/qmm)

set(CPACK_GENERATOR TGZ)
find_program(QMM_DPKG_SHLIBDEPS dpkg-shlibdeps)
if(QMM_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_CONTACT "The qmm project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# This leaves out qmm-bench's peers, whose libraries the package would otherwise depend on.
set(CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR};${PROJECT_NAME};Unspecified;/")
include(CPack)
