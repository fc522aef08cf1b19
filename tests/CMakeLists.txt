function(torchrig_test_program name)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE torchrig torchrig_json GTest::gmock)
  target_compile_definitions(${name} PRIVATE TEST_SOURCE_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
  target_compile_options(${name} PRIVATE -O0)
endfunction()

torchrig_test_program(scenario)
torchrig_unit(scenario scenario scenario/jobs.cpp scenario/main.cpp scenario/training.cpp)
