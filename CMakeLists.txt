cmake_minimum_required(VERSION 3.24)
project(torchrig VERSION 0.4.0 LANGUAGES C CXX
  DESCRIPTION "Training and serving rigging for LibTorch")

option(TORCHRIG_BUILD_CLI "Build the torchrig command" ON)
option(TORCHRIG_BUILD_SERVER "Build rig::Server and torchrig serve, which need the headers of Boost" ON)
option(TORCHRIG_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(TORCHRIG_BUILD_TESTS "Build the tests and benchmarks" OFF)
set(TORCHRIG_SANITIZE "" CACHE STRING "address (with UBSan), thread, or empty")

include(GNUInstallDirs)
include(cmake/settings.cmake)
include(cmake/dependencies.cmake)

# First, so that the demo's own long unit is not the last to start.
if(TORCHRIG_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
add_subdirectory(torchrig)
if(TORCHRIG_BUILD_CLI)
  add_subdirectory(cli)
endif()
if(TORCHRIG_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
include(cmake/install.cmake)
