# A project of its own, on an installed torchrig. It needs no C or C++ compiler.
cmake_minimum_required(VERSION 3.24)
project(heat LANGUAGES Fortran)
find_package(MPI REQUIRED)
find_package(torchrig REQUIRED)

add_executable(heat heat.f90)
target_link_libraries(heat PRIVATE torchrig::fortran MPI::MPI_Fortran)
