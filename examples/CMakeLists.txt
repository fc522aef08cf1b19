function(torchrig_example name)
  add_executable(${name})
  torchrig_unit(${name} ${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE torchrig::torchrig torchrig_cli11)
  # The time goes into LibTorch's kernels, so more optimisation would only slow the build.
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

torchrig_example(digits digits/images.cpp digits/main.cpp)
target_link_libraries(digits PRIVATE ZLIB::ZLIB torchrig_rapidjson)
target_compile_definitions(digits PRIVATE DIGITS_CSV="${CMAKE_CURRENT_SOURCE_DIR}/data/digits.csv")

foreach(name finetune finetune_exported lora pretrained serve)
  torchrig_example(${name} ${name}.cpp)
endforeach()
if(TORCHRIG_BUILD_SERVER)
  torchrig_example(train_and_serve train_and_serve.cpp)
endif()
