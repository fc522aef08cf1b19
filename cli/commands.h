#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Each returns the exit status.
namespace torchrig::cli {

struct InspectOptions {
  bool json = false;
  bool graph = false;
  bool frozen = false;
  std::vector<std::string> disabled_passes;
};

struct QuantizeOptions {
  std::string dtype = "int8";
  /// If not empty, a file of samples for `method`.
  std::string inputs;
  std::string method = "forward";
};

int quantize(const std::string& from, const std::string& to, const QuantizeOptions& options);
int inspect(const std::string& path, const InspectOptions& options);
/// An empty `dtype` casts nothing, and a `max_shard_bytes` of 0 is no limit.
int convert(const std::string& from, const std::string& to, const std::string& key,
            const std::string& dtype, int64_t max_shard_bytes);
int diff(const std::string& first, const std::string& second, const std::string& key,
         double tolerance);
int pack(const std::string& from, const std::string& to, const std::string& key,
         const std::string& plan);

int print_cmake_dir();
int print_prefix();
/// Becomes `python3 -m torchrig export ARGUMENTS...`.
int export_with_python(std::vector<char*> arguments);

int doctor();
/// One rank of the doctor's self-test.
int self_test();
int count_gpus();

std::string version_text();

}  // namespace torchrig::cli
