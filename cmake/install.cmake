include(CMakePackageConfigHelpers)
include(${CMAKE_CURRENT_LIST_DIR}/search_path.cmake)

install(TARGETS torchrig torchrig_check EXPORT torchrig FILE_SET HEADERS)
torchrig_set_search_path(torchrig_check ${CMAKE_INSTALL_LIBDIR})
torchrig_set_search_path(torchrig ${CMAKE_INSTALL_LIBDIR})
if(TARGET torchrig_cuda)
  install(TARGETS torchrig_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
  torchrig_set_search_path(torchrig_cuda ${CMAKE_INSTALL_LIBDIR})
endif()
if(TORCHRIG_BUILD_CLI)
  install(TARGETS torchrig_cli EXPORT torchrig)
  torchrig_set_search_path(torchrig_cli ${CMAKE_INSTALL_BINDIR})
endif()
install(EXPORT torchrig NAMESPACE torchrig:: FILE torchrigTargets.cmake DESTINATION ${package_dir})

configure_package_config_file(cmake/torchrigConfig.cmake.in torchrigConfig.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(torchrigConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/find_torch.cmake cmake/wheel_fixes.cmake ${PROJECT_BINARY_DIR}/torchrigConfig.cmake
  ${PROJECT_BINARY_DIR}/torchrigConfigVersion.cmake DESTINATION ${package_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})
# Of the libraries that were unpacked for this build, and are compiled into it.
if(EXISTS ${PROJECT_BINARY_DIR}/libraries/licenses)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/libraries/licenses DESTINATION ${CMAKE_INSTALL_DOCDIR})
endif()

# As source, since each Fortran compiler has its own format of modules.
install(DIRECTORY fortran/ DESTINATION ${fortran_dir})
if(TORCHRIG_BUILD_CLI AND NOT TORCHRIG_WHEEL)
  install(DIRECTORY python/torchrig DESTINATION ${python_dir} PATTERN __pycache__ EXCLUDE)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  include(CPack)
endif()
