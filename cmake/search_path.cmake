# Where installed files look for libraries at run time, and the installed package for LibTorch.
# Sets `relative_torch`, a place relative to the prefix, and `absolute_torch`, which may be empty.

# What ./dev has set up goes with the checkout, and a wheel goes to other machines.
function(torchrig_outlasts_the_build result folder)
  set(dev_folder ${PROJECT_SOURCE_DIR}/.dev)
  cmake_path(IS_PREFIX dev_folder ${folder} NORMALIZE is_of_dev)
  cmake_path(IS_PREFIX PROJECT_BINARY_DIR ${folder} NORMALIZE is_of_build)
  if(TORCHRIG_WHEEL OR is_of_dev OR is_of_build)
    set(${result} OFF PARENT_SCOPE)
  else()
    set(${result} ON PARENT_SCOPE)
  endif()
endfunction()

if(TORCHRIG_WHEEL)
  set(relative_torch ../torch)
else()
  set(relative_torch ${CMAKE_INSTALL_LIBDIR}/torchrig/torch)
endif()
torchrig_outlasts_the_build(outlasts ${TORCH_INSTALL_PREFIX})
set(absolute_torch)
if(outlasts)
  set(absolute_torch ${TORCH_INSTALL_PREFIX})
endif()

# `from` is the folder of the target in the prefix. Call this after installing the target.
function(torchrig_set_search_path target from)
  set(of_torch ${TORCH_INSTALL_PREFIX}/lib)
  if(NOT TORCHRIG_WHEEL)
    # These come before the toolkit's, for the reason in wheel_fixes.cmake.
    list(APPEND of_torch ${torchrig_wheel_libraries})
  endif()
  set(path)
  foreach(folder IN LISTS of_torch)
    file(RELATIVE_PATH in_torch ${TORCH_INSTALL_PREFIX} ${folder})
    file(RELATIVE_PATH relative /prefix/${from} /prefix/${relative_torch}/${in_torch})
    list(APPEND path $ORIGIN/${relative})
  endforeach()

  set(folders ${of_torch} ${CUDAToolkit_LIBRARY_DIR})
  foreach(library ${torchrig_utf8proc_LIBRARY} ${torchrig_pcre2_LIBRARY} ${ZLIB_LIBRARIES} ${OpenMP_CXX_LIBRARIES})
    if(IS_ABSOLUTE ${library} AND NOT library MATCHES "\\.a$")
      cmake_path(GET library PARENT_PATH folder)
      if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
        list(APPEND folders ${folder})
      endif()
    endif()
  endforeach()
  foreach(folder IN LISTS folders)
    cmake_path(NORMAL_PATH folder)
    torchrig_outlasts_the_build(outlasts ${folder})
    if(outlasts)
      list(APPEND path ${folder})
    endif()
  endforeach()

  # In a conda environment, LibTorch is in our own prefix.
  file(RELATIVE_PATH own /prefix/${from} /prefix/${CMAKE_INSTALL_LIBDIR})
  list(PREPEND path $ORIGIN/${own})
  list(REMOVE_DUPLICATES path)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${path}" INSTALL_REMOVE_ENVIRONMENT_RPATH ON)

  # That property leaves what a compiler puts last, as conda's does with its own environment.
  torchrig_outlasts_the_build(outlasts ${CMAKE_CXX_COMPILER})
  if(NOT outlasts)
    list(JOIN path : path)
    install(CODE "file(RPATH_SET NEW_RPATH [[${path}]]
      FILE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${from}/$<TARGET_FILE_NAME:${target}>\")")
  endif()
endfunction()
