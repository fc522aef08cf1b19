add_executable(bench EXCLUDE_FROM_ALL)
torchrig_unit(bench bench
  bench_c_api.cpp bench_checkpoint.cpp bench_exported.cpp bench_io.cpp bench_optim.cpp bench_products.cpp
  bench_server.cpp bench_switch.cpp bench_train.cpp main.cpp)
target_link_libraries(bench PRIVATE torchrig_objects torchrig_json simulated_device)
target_compile_options(bench PRIVATE -O1)
if(TARGET examples)
  add_dependencies(bench examples)
endif()
