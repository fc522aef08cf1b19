# A project of its own, on an installed torchrig. It needs no C++ compiler.
cmake_minimum_required(VERSION 3.24)
project(infer LANGUAGES C)
find_package(torchrig REQUIRED)

add_executable(infer infer.c)
target_link_libraries(infer PRIVATE torchrig::c)
