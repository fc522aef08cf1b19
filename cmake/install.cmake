include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/torchrig)
install(TARGETS torchrig EXPORT torchrig FILE_SET HEADERS)
if(TORCHRIG_BUILD_CLI)
  install(TARGETS torchrig_cli EXPORT torchrig)
endif()
install(EXPORT torchrig NAMESPACE torchrig:: FILE torchrigTargets.cmake DESTINATION ${package_dir})

configure_package_config_file(cmake/torchrigConfig.cmake.in torchrigConfig.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(torchrigConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/find_torch.cmake cmake/wheel_fixes.cmake ${PROJECT_BINARY_DIR}/torchrigConfig.cmake
  ${PROJECT_BINARY_DIR}/torchrigConfigVersion.cmake DESTINATION ${package_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  include(CPack)
endif()
