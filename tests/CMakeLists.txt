# `library` is torchrig, or torchrig_objects for a program that needs what is not exported.
function(torchrig_test_program name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} torchrig_json GTest::gmock)
  target_compile_options(${name} PRIVATE -O0)
endfunction()

torchrig_test_program(unit_tests torchrig_objects)
target_link_libraries(unit_tests PRIVATE GTest::gtest_main)
torchrig_unit(unit_tests modules
  checkpoint/checkpoints_test.cpp core/core_test.cpp data/loader_test.cpp data/seeds_test.cpp docs/snippets.cpp
  io/fuzz_test.cpp module/evaluation_test.cpp module/inspection_test.cpp module/recompute_test.cpp
  module/state_dict_test.cpp module/ties_and_moves_test.cpp optim/loss_scale_test.cpp optim/optimizer_test.cpp
  optim/schedules_test.cpp)
torchrig_unit(unit_tests cpu
  cpu/allocator_test.cpp cpu/convolution_test.cpp cpu/direct_gradients_test.cpp cpu/products_test.cpp
  io/page_cache_test.cpp)
torchrig_unit(unit_tests pool
  pool/device_route_test.cpp pool/groups_test.cpp pool/pool_test.cpp pool/preemption_test.cpp
  pool/row_lookup_test.cpp)

torchrig_test_program(rank_tests torchrig)
torchrig_unit(rank_tests ranks
  package/released_includes.cpp comm/collectives_test.cpp comm/communicator_test.cpp optim/clipping_test.cpp
  optim/sharded_test.cpp parallel/batch_norm_test.cpp parallel/ddp_test.cpp parallel/drift_test.cpp
  parallel/gradients_test.cpp parallel/join_test.cpp parallel/reruns_test.cpp parallel/teams_test.cpp
  support/ranks_main.cpp)

torchrig_test_program(scenario torchrig_objects)
torchrig_unit(scenario scenario scenario/jobs.cpp scenario/main.cpp scenario/peers.cpp scenario/training.cpp)

torchrig_test_program(fuzz_files torchrig_objects EXCLUDE_FROM_ALL io/fuzz_main.cpp)

torchrig_test_program(soak torchrig_objects EXCLUDE_FROM_ALL pool/soak.cpp)

# One source for each public header, which includes only that.
get_target_property(headers torchrig HEADER_SET)
add_library(public_headers OBJECT EXCLUDE_FROM_ALL)
target_link_libraries(public_headers PRIVATE torchrig)
target_compile_options(public_headers PRIVATE -O0 -Werror)
foreach(header IN LISTS headers)
  cmake_path(GET header STEM name)
  file(CONFIGURE OUTPUT headers/${name}.cpp CONTENT "#include \"${header}\"\n")
  target_sources(public_headers PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/headers/${name}.cpp)
endforeach()

add_test(NAME unit COMMAND unit_tests --gtest_brief=1)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # A processor with AVX-512 would otherwise never run the narrower kernels.
  add_test(NAME avx2_kernels COMMAND unit_tests --gtest_brief=1 --gtest_filter=Products*:Convolution*)
  set_tests_properties(avx2_kernels PROPERTIES ENVIRONMENT ATEN_CPU_CAPABILITY=avx2)
endif()
foreach(transport auto gloo)
  foreach(ranks 2 3 4)
    add_test(NAME ranks_${ranks}_${transport} COMMAND torchrig_cli run -n ${ranks} -- $<TARGET_FILE:rank_tests> --gtest_brief=1)
    set_tests_properties(ranks_${ranks}_${transport} PROPERTIES ENVIRONMENT TORCHRIG_TRANSPORT=${transport})
  endforeach()
endforeach()

file(GLOB python_tests CONFIGURE_DEPENDS */test_*.py)
foreach(file IN LISTS python_tests)
  cmake_path(GET file STEM name)
  string(REGEX REPLACE "^test_" "" name ${name})
  add_test(NAME ${name} COMMAND python3 -m pytest -q ${file} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT TORCHRIG_BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()

get_directory_property(all_tests TESTS)
set_tests_properties(${all_tests} PROPERTIES TIMEOUT 1500
  ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
