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

# Each of the others is a whole program that compiles alone. Here they share one unit, each in a
# namespace, and one executable, which runs the one that it is called as.
set(names actor_critic finetune finetune_exported lora pretrained serve translate vq_vae)
if(TORCHRIG_BUILD_SERVER)
  list(APPEND names train_and_serve)
endif()
foreach(name IN LISTS names)
  file(STRINGS ${name}.cpp lines REGEX "^#include ")
  list(APPEND includes ${lines})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name}.cpp)
  string(APPEND programs "namespace ${name} {\n#include \"${name}.cpp\"\n}\n")
  string(APPEND choices "  if (name == \"${name}\") return ${name}::main(argc, argv);\n")
endforeach()
list(JOIN includes "\n" includes)
configure_file(all_examples.cpp.in all_examples.cpp @ONLY)
torchrig_example(examples torchrig::torchrig ${CMAKE_CURRENT_BINARY_DIR}/all_examples.cpp)
foreach(name IN LISTS names)
  add_custom_command(TARGET examples POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink examples $<TARGET_FILE_DIR:examples>/${name})
  add_custom_target(${name} DEPENDS examples)
endforeach()
