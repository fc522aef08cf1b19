# `library` is torchrig, or torchrig_objects for a program that needs what is not exported.
function(torchrig_test_program name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} torchrig_json GTest::gmock)
  target_compile_options(${name} PRIVATE -O0)
endfunction()

add_library(simulated_device OBJECT)
target_link_libraries(simulated_device PRIVATE torchrig_objects)
torchrig_optimise_less(simulated_device)
torchrig_unit(simulated_device simulated
  simulated/backend.cpp simulated/cuda_operators.cpp simulated/machine.cpp simulated/operators.cpp
  simulated/runtime.cpp simulated/simulated.cpp)

torchrig_test_program(unit_tests "torchrig_objects;simulated_device")
torchrig_unit(unit_tests modules
  checkpoint/checkpoints_test.cpp checkpoint/exactness_test.cpp core/core_test.cpp data/loader_test.cpp data/seeds_test.cpp docs/snippets.cpp
  io/fuzz_test.cpp module/evaluation_test.cpp module/inspection_test.cpp module/losses_test.cpp
  module/recompute_test.cpp
  module/skip_init_test.cpp module/state_dict_test.cpp module/ties_and_moves_test.cpp optim/loss_scale_test.cpp optim/optimizer_test.cpp
  optim/schedules_test.cpp support/unit_main.cpp
  checkpoint/format_test.cpp checkpoint/history_test.cpp checkpoint/property_test.cpp data/sampler_test.cpp data/stream_test.cpp
  exported/exported_test.cpp optim/ema_test.cpp)
torchrig_unit(unit_tests pool
  cpu/allocator_test.cpp cpu/convolution_test.cpp cpu/direct_gradients_test.cpp cpu/products_test.cpp
  io/page_cache_test.cpp io/replacing_test.cpp
  device/lone_team_test.cpp device/one_rank_test.cpp device/simulated_test.cpp
  graph/graph_test.cpp graph/rows_test.cpp
  inference/compilation_test.cpp inference/frozen_test.cpp inference/random_graphs_test.cpp inference/training_test.cpp
  pool/groups_test.cpp pool/pool_test.cpp pool/preemption_test.cpp
  pool/row_lookup_test.cpp pool/state_test.cpp)
torchrig_unit(unit_tests pool
  pool/sharing_test.cpp pool/siblings_test.cpp pool/variants_test.cpp inference/real_tokens_test.cpp
  text/tokenizer_test.cpp c_api/c_api_test.cpp)

if(TORCHRIG_BUILD_SERVER)
  torchrig_unit(unit_tests pool server/scheduler_test.cpp server/server_test.cpp)
  add_library(faulty_operators MODULE server/faulty_operators.cpp)
  target_link_libraries(faulty_operators PRIVATE torch)
  target_compile_options(faulty_operators PRIVATE -O0)
  add_library(slow_disk MODULE server/slow_disk.cpp)
  target_compile_options(slow_disk PRIVATE -U_FORTIFY_SOURCE)
endif()

# One program has these on the shared library, as users do. The simulated device needs the objects.
add_library(rank_suites OBJECT)
target_link_libraries(rank_suites PRIVATE torch torchrig_json GTest::gmock)
target_include_directories(rank_suites PRIVATE $<TARGET_PROPERTY:torchrig,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(rank_suites PRIVATE -O0)
torchrig_unit(rank_suites ranks
  checkpoint/own_state_test.cpp checkpoint/shards_test.cpp
  comm/collectives_test.cpp comm/communicator_test.cpp data/sharing_test.cpp optim/clipping_test.cpp
  optim/sharded_test.cpp parallel/batch_norm_test.cpp parallel/ddp_test.cpp parallel/drift_test.cpp
  parallel/gradients_test.cpp parallel/join_test.cpp parallel/reruns_test.cpp parallel/teams_test.cpp
  support/ranks_main.cpp
  sharding/access_test.cpp sharding/branches_test.cpp sharding/files_test.cpp sharding/training_test.cpp)
torchrig_test_program(rank_tests "torchrig;rank_suites")
torchrig_test_program(device_rank_tests "torchrig_objects;simulated_device;rank_suites" device/ranks_test.cpp)

torchrig_test_program(scenario "torchrig_objects;simulated_device")
torchrig_unit(scenario scenario
  scenario/exported.cpp scenario/files.cpp scenario/jobs.cpp scenario/lora.cpp scenario/main.cpp
  scenario/peers.cpp scenario/sharded.cpp scenario/text.cpp scenario/training.cpp)

torchrig_test_program(fuzz_files torchrig_objects EXCLUDE_FROM_ALL io/fuzz_main.cpp)
foreach(name unit_tests fuzz_files)
  target_compile_definitions(${name} PRIVATE STORED_PROGRAMS="${CMAKE_CURRENT_SOURCE_DIR}/exported/stored")
endforeach()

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
  add_test(NAME avx2_kernels COMMAND unit_tests --gtest_brief=1 --gtest_filter=Products*:Convolution*:Compiled*:Int8*:Trained*)
  set_tests_properties(avx2_kernels PROPERTIES ENVIRONMENT ATEN_CPU_CAPABILITY=avx2)
endif()
foreach(transport auto gloo)
  foreach(ranks 2 3 4)
    add_test(NAME ranks_${ranks}_${transport} COMMAND torchrig_cli run -n ${ranks} -- $<TARGET_FILE:rank_tests> --gtest_brief=1)
    set_tests_properties(ranks_${ranks}_${transport} PROPERTIES ENVIRONMENT TORCHRIG_TRANSPORT=${transport})
  endforeach()
endforeach()

# The suites that take their device from TORCHRIG_TEST_DEVICE.
set(device_suites Autocast.Nests* Checkpoints.* Ema.* Exported.* LinearCrossEntropy.Has* Loader.* LoneTeam.* LossScale.* OnDevice.* Optimizer.* Pipeline.* Pool.*
  Preemption.* Recompute.* Server.* Simulated.*)
list(JOIN device_suites : device_suites)
foreach(device simulated cuda)
  # Not brief, so that a crash or a hang shows its test.
  add_test(NAME ${device}_unit COMMAND unit_tests --gtest_filter=${device_suites})
  add_test(NAME ${device}_ranks COMMAND torchrig_cli run -n 2 -- $<TARGET_FILE:device_rank_tests>)
  set_tests_properties(${device}_unit ${device}_ranks PROPERTIES
    ENVIRONMENT TORCHRIG_TEST_DEVICE=${device} LABELS device SKIP_RETURN_CODE 77)
endforeach()
# On index 1, work that strays to device 0 shows.
set_property(TEST simulated_unit APPEND PROPERTY ENVIRONMENT RANK=0 WORLD_SIZE=1 LOCAL_RANK=1)

# One process for each folder, since each has to import torch.
file(GLOB python_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.py)
list(TRANSFORM python_tests REPLACE "/.*" "")
list(REMOVE_DUPLICATES python_tests)
if(TORCHRIG_SANITIZE)
  # Python cannot open a library that needs a sanitizer's runtime.
  list(REMOVE_ITEM python_tests c_api)
endif()
foreach(folder IN LISTS python_tests)
  string(REGEX REPLACE "^gpu$" cuda_python name ${folder})
  add_test(NAME ${name} COMMAND python3 -m pytest -q tests/${folder} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT TORCHRIG_BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()

set_tests_properties(device cuda_python PROPERTIES LABELS device)
set_tests_properties(cuda_python PROPERTIES SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped")
# They are long, so a first parallel run would otherwise end with one alone.
set_tests_properties(checkpoint comm examples server sharding PROPERTIES COST 1)

get_directory_property(all_tests TESTS)
set_tests_properties(${all_tests} PROPERTIES TIMEOUT 1500
  ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
# They run side by side in a stage of ./dev gpu-check.
set_tests_properties(cuda_python cuda_ranks cuda_unit PROPERTIES TIMEOUT 540)
# The other tests compare with Python on the CPU, and start more ranks than a host has GPUs.
list(FILTER all_tests EXCLUDE REGEX "^cuda_")
set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=set:)
