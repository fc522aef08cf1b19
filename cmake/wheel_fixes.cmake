# Adds to the target `torch` what a program needs in order to link and run on one of PyPI's wheels.

# A wheel brings its own NCCL and CUDA libraries. They must come before the toolkit's, which have the
# same names and may be older.
file(GLOB torchrig_wheel_libraries LIST_DIRECTORIES true "${TORCH_INSTALL_PREFIX}/../nvidia/*/lib")
foreach(torchrig_folder IN LISTS torchrig_wheel_libraries)
  cmake_path(NORMAL_PATH torchrig_folder)
  set_property(TARGET torch APPEND PROPERTY INTERFACE_LINK_OPTIONS "LINKER:-rpath,${torchrig_folder}")
endforeach()

# In 2.11, libtorch.so exports a copy of std::filesystem::remove_all that crashes. The system's wins
# if its library is loaded first.
if(EXISTS "${TORCH_INSTALL_PREFIX}/lib/libtorch.so")
  file(STRINGS "${TORCH_INSTALL_PREFIX}/lib/libtorch.so" torchrig_exports_filesystem
    REGEX "^_ZNSt10filesystem10remove_all" LIMIT_COUNT 1)
  if(torchrig_exports_filesystem)
    set_property(TARGET torch APPEND PROPERTY INTERFACE_LINK_OPTIONS
      "LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state")
  endif()
endif()
