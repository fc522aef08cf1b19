# A project of its own. It uses an installed torchrig, or fetches it with -DTORCHRIG_GIT=URL.
cmake_minimum_required(VERSION 3.24)
project(quickstart LANGUAGES C CXX)

if(TORCHRIG_GIT)
  include(FetchContent)
  FetchContent_Declare(torchrig GIT_REPOSITORY ${TORCHRIG_GIT} GIT_TAG HEAD)
  FetchContent_MakeAvailable(torchrig)
else()
  find_package(torchrig REQUIRED)
endif()

add_executable(quickstart main.cpp)
target_link_libraries(quickstart PRIVATE torchrig::torchrig)
