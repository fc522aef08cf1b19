include(FetchContent)

if(NOT TARGET torch)
  include(${CMAKE_CURRENT_LIST_DIR}/find_torch.cmake)
endif()
if(Torch_VERSION AND Torch_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torchrig needs LibTorch 2.11 or later, but ${Torch_DIR} has ${Torch_VERSION}. "
    "Point CMAKE_PREFIX_PATH at a newer one, or use ./dev --with conda.")
endif()
include(${CMAKE_CURRENT_LIST_DIR}/wheel_fixes.cmake)
list(APPEND CMAKE_INSTALL_RPATH ${TORCH_INSTALL_PREFIX}/lib)

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)

# Defines `target` for a header-only library: the installed header, or else a download.
function(torchrig_header_library target header repository tag folder)
  find_path(${target}_INCLUDE_DIR ${header})
  set(include_dir ${${target}_INCLUDE_DIR})
  if(NOT include_dir)
    FetchContent_Declare(${target} GIT_REPOSITORY https://github.com/${repository}.git
      GIT_TAG ${tag} GIT_SHALLOW ON SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${target})
    set(include_dir ${${target}_SOURCE_DIR}/${folder})
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} SYSTEM INTERFACE ${include_dir})
endfunction()

torchrig_header_library(torchrig_highway hwy/highway.h google/highway 1.3.0 .)
torchrig_header_library(torchrig_json nlohmann/json.hpp nlohmann/json v3.12.0 include)
torchrig_header_library(torchrig_xxhash xxhash.h Cyan4973/xxHash v0.8.3 .)
if(TORCHRIG_BUILD_CLI OR TORCHRIG_BUILD_EXAMPLES)
  torchrig_header_library(torchrig_cli11 CLI/CLI.hpp CLIUtils/CLI11 v2.5.0 include)
endif()

if(TORCHRIG_BUILD_EXAMPLES)
  find_package(ZLIB)
  if(NOT ZLIB_FOUND)
    set(ZLIB_BUILD_EXAMPLES OFF)
    set(SKIP_INSTALL_ALL ON)
    FetchContent_Declare(zlib GIT_REPOSITORY https://github.com/madler/zlib.git GIT_TAG v1.3.1 GIT_SHALLOW ON)
    FetchContent_MakeAvailable(zlib)
    add_library(ZLIB::ZLIB ALIAS zlibstatic)
  endif()
endif()

if(TORCHRIG_BUILD_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest.git
    GIT_TAG v1.17.0 GIT_SHALLOW ON FIND_PACKAGE_ARGS CONFIG)
  FetchContent_MakeAvailable(GTest)
endif()
