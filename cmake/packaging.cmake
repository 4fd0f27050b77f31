# `cmake --install`, and `cpack` for a .deb and a tarball.
include(GNUInstallDirs)

install(TARGETS lockstep)
install(FILES LICENSE TYPE DOC)
install(FILES README.md TYPE DOC OPTIONAL)
install(DIRECTORY docs deploy TYPE DOC USE_SOURCE_PERMISSIONS)
install(FILES src/cli/completion.bash RENAME lockstep
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
# CUDA's libraries are often outside the loader's own folders.
set_target_properties(lockstep PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(LOCKSTEP_WITH_CUDA)
  set(CPACK_PACKAGE_NAME lockstep-cuda${CUDAToolkit_VERSION_MAJOR})
else()
  set(CPACK_PACKAGE_NAME lockstep-cpu)
endif()
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_FILE_NAME ${CPACK_PACKAGE_NAME}-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Inference server for mixture-of-experts models")
set(CPACK_PACKAGE_DESCRIPTION "Serves DeepSeek-family models on one machine or many.")
set(CPACK_PACKAGE_CONTACT "The lockstep authors")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# dpkg-shlibdeps does not see the libraries that are loaded on first use.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, libcurl4 (>= 7.85), libzmq5")
# Every build installs the same program, so one takes the place of another.
set(CPACK_DEBIAN_PACKAGE_PROVIDES lockstep)
set(CPACK_DEBIAN_PACKAGE_CONFLICTS lockstep)
set(CPACK_DEBIAN_PACKAGE_REPLACES lockstep)
include(CPack)
