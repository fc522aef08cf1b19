# Defines `torchrig_torch_cuda`, for code that uses LibTorch's CUDA libraries, if there are such and
# CUDA's headers are found.

# A wheel brings its own NCCL, whose header must be the one that LibTorch was built with.
set(nvidia ${TORCH_INSTALL_PREFIX}/../nvidia)
if(TARGET torch_cuda)
  find_path(TORCHRIG_NCCL_INCLUDE_DIR nccl.h HINTS ${nvidia}/nccl/include REQUIRED)
  add_library(torchrig_torch_cuda INTERFACE IMPORTED)
  target_include_directories(torchrig_torch_cuda INTERFACE ${TORCHRIG_NCCL_INCLUDE_DIR})
  target_link_libraries(torchrig_torch_cuda INTERFACE torch)
elseif(EXISTS ${TORCH_INSTALL_PREFIX}/lib/libtorch_cuda.so)
  # The packages that torch depends on have all of CUDA's headers but those of nvidia-cuda-crt.
  file(GLOB folders LIST_DIRECTORIES true ${nvidia}/*/include)
  file(GLOB runtime ${nvidia}/*/lib/libcudart.so.*)
  find_path(crt crt/host_config.h PATHS ${folders} NO_DEFAULT_PATH NO_CACHE)
  if(crt AND runtime)
    add_library(torchrig_torch_cuda INTERFACE IMPORTED)
    target_include_directories(torchrig_torch_cuda INTERFACE ${folders})
    target_compile_definitions(torchrig_torch_cuda INTERFACE USE_C10D_NCCL)
    target_link_libraries(torchrig_torch_cuda INTERFACE torch ${runtime}
      ${TORCH_INSTALL_PREFIX}/lib/libtorch_cuda.so ${TORCH_INSTALL_PREFIX}/lib/libc10_cuda.so)
  else()
    message(WARNING "CUDA's headers were not found, so torchrig is built without NCCL. "
      "Install the CUDA toolkit, or the Python package nvidia-cuda-crt beside torch.")
  endif()
endif()
