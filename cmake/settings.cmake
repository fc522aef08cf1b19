set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()

# Places in the prefix. A wheel's prefix is its Python package.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/torchrig)
set(fortran_dir ${CMAKE_INSTALL_DATADIR}/torchrig/fortran)
if(TORCHRIG_WHEEL)
  set(python_dir ..)
else()
  set(python_dir ${CMAKE_INSTALL_DATADIR}/torchrig/python)
endif()

# The loops that need more than -O2 ask for it with `omp simd`.
add_compile_options(-Wall -Wextra $<$<CONFIG:Release>:-O2>)

if(TORCHRIG_SANITIZE STREQUAL "address")
  set(sanitizer -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
elseif(TORCHRIG_SANITIZE STREQUAL "thread")
  set(sanitizer -fsanitize=thread)
elseif(TORCHRIG_SANITIZE)
  message(FATAL_ERROR "TORCHRIG_SANITIZE is '${TORCHRIG_SANITIZE}'. Use address or thread.")
endif()
if(TORCHRIG_SANITIZE)
  # Optimising instrumented code takes longer than the tests then save.
  add_compile_options(${sanitizer} -O0 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizer})
endif()

# Compiles the given sources of a target as one unit. Parsing and instantiating LibTorch's headers
# takes 12 to 22 s a file, and still 14 s with a precompiled header, so a few large units are the
# quickest build. Names in anonymous namespaces must therefore be unique within a unit.
function(torchrig_unit target unit)
  target_sources(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${unit})
endfunction()

# For a target whose time goes into other code, where more optimisation would only slow the build.
function(torchrig_optimise_less target)
  target_compile_options(${target} PRIVATE $<$<AND:$<CONFIG:Release>,$<NOT:$<BOOL:${TORCHRIG_SANITIZE}>>>:-O1>)
endfunction()
