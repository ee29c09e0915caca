# What `cmake --install` and `cpack` deliver: the headers, the CMake package and the command.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(tpkit_package_dir ${CMAKE_INSTALL_DATADIR}/cmake/tpkit)
configure_package_config_file(cmake/tpkitConfig.cmake.in package/tpkitConfig.cmake
  INSTALL_DESTINATION ${tpkit_package_dir} PATH_VARS CMAKE_INSTALL_INCLUDEDIR
  NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(package/tpkitConfigVersion.cmake
  COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)

install(DIRECTORY include/tpkit TYPE INCLUDE)
install(DIRECTORY cmake/compiled DESTINATION ${tpkit_package_dir})
install(FILES cmake/Libraries.cmake cmake/Cuda.cmake cmake/Compiled.cmake
              ${PROJECT_BINARY_DIR}/package/tpkitConfig.cmake
              ${PROJECT_BINARY_DIR}/package/tpkitConfigVersion.cmake
        DESTINATION ${tpkit_package_dir})
if(TARGET tpkit)
  # CUDA's libraries often lie where the loader does not look.
  set_target_properties(tpkit PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS tpkit)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME tpkit-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
