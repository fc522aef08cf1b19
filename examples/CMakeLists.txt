function(torchrig_example name library)
  add_executable(${name})
  torchrig_unit(${name} ${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${library} torchrig_cli11)
  torchrig_optimise_less(${name})
endfunction()

# The demo links only the rooms that it uses, so that it need not wait for the others.
torchrig_example(digits torchrig_training digits/images.cpp digits/main.cpp)
target_link_libraries(digits PRIVATE ZLIB::ZLIB torchrig_rapidjson)
target_compile_definitions(digits PRIVATE DIGITS_CSV="${CMAKE_CURRENT_SOURCE_DIR}/data/digits.csv")

foreach(name finetune finetune_exported lora pretrained serve)
  torchrig_example(${name} torchrig::torchrig ${name}.cpp)
endforeach()
if(TORCHRIG_BUILD_SERVER)
  torchrig_example(train_and_serve torchrig::torchrig train_and_serve.cpp)
endif()
