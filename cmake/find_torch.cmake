# Defines the target `torch`, for torchrig's own build and for its installed package. It looks in
# the project's usual places, and then in `torchrig_torch_fallback`.

find_file(torchrig_torch_config TorchConfig.cmake HINTS ${Torch_DIR} ENV Torch_DIR
  PATHS ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH ${torchrig_torch_fallback} ${CMAKE_SYSTEM_PREFIX_PATH}
  PATH_SUFFIXES share/cmake/Torch Torch NO_DEFAULT_PATH NO_CACHE)
if(NOT torchrig_torch_config)
  message(FATAL_ERROR "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH, or use ./dev.")
endif()
cmake_path(GET torchrig_torch_config PARENT_PATH torchrig_torch_dir)
set(Torch_DIR "${torchrig_torch_dir}" CACHE PATH "The folder of TorchConfig.cmake" FORCE)
set(Torch_DIR "${torchrig_torch_dir}")
get_filename_component(TORCH_INSTALL_PREFIX "${Torch_DIR}/../../.." ABSOLUTE)
find_program(TORCHRIG_NVCC nvcc HINTS ENV CUDA_PATH ENV CUDA_HOME ${CUDAToolkit_ROOT} /usr/local/cuda
  PATH_SUFFIXES bin)

if(NOT TORCHRIG_WHEEL AND
    (TORCHRIG_NVCC OR CMAKE_CUDA_COMPILER OR NOT EXISTS "${TORCH_INSTALL_PREFIX}/lib/libtorch_cuda.so"))
  # LibTorch probes the GPUs with a CUDA program, whose dialect would follow that of C++.
  if(NOT CMAKE_CUDA_STANDARD)
    set(CMAKE_CUDA_STANDARD 17)
  endif()
  find_package(Torch REQUIRED GLOBAL)
else()
  # PyPI's wheels have CUDA, and their CMake files refuse a machine without the toolkit. These are
  # the libraries that a CPU build has too. libtorch.so loads the rest.
  include("${Torch_DIR}/TorchConfigVersion.cmake")
  set(Torch_VERSION ${PACKAGE_VERSION})
  set(TORCH_INCLUDE_DIRS "${TORCH_INSTALL_PREFIX}/include" "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
  set(TORCH_LIBRARIES torch)
  add_library(torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(torch INTERFACE ${TORCH_INCLUDE_DIRS})
  target_compile_definitions(torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  target_link_libraries(torch INTERFACE -Wl,--push-state,--no-as-needed "${TORCH_INSTALL_PREFIX}/lib/libtorch.so"
    -Wl,--pop-state "${TORCH_INSTALL_PREFIX}/lib/libtorch_cpu.so" "${TORCH_INSTALL_PREFIX}/lib/libc10.so")
endif()
