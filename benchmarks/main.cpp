// bench NAME ARGS...: one program for all benchmarks, so that they compile as one unit.
#include <iostream>

#include "benchmarks/sides.h"

int main(int argc, char** argv) try {
  const std::map<std::string, int (*)(char**)> sides{
      {"c_api", bench_c_api::run},       {"checkpoint", bench_checkpoint::run},
      {"exported", bench_exported::run}, {"io", bench_io::run},
      {"optim", bench_optim::run},       {"products", bench_products::run},
      {"server", bench_server::run},     {"switch", bench_switch::run},
      {"train", bench_train::run}};
  return sides.at(argc > 1 ? argv[1] : "")(argv + 1);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
