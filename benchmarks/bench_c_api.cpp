// Both sides of bench_c_api.py: bench c_api MODEL.pt2 WIDTH.

#include <iostream>

#include <nlohmann/json.hpp>
#include <torch/torch.h>
#include <torchrig/c_api.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"

namespace bench_c_api {
namespace {

void check(torchrig_status status) {
  if (status != TORCHRIG_OK) throw std::runtime_error(torchrig_last_error());
}

}  // namespace

int run(char** argv) {
  const std::array<int64_t, 2> sizes{1, std::stoll(argv[2])};
  std::vector<float> row(sizes[1], 0.5F);
  float first = 0;

  const auto net = rig::load_exported(argv[1])->freeze();
  const auto wrap_in_cpp = [&] { return torch::from_blob(row.data(), sizes); };
  const auto call_in_cpp = [&](const torch::Tensor& input) {
    first = *net(input).toTensor().const_data_ptr<float>();
  };

  torchrig_model* model = nullptr;
  check(torchrig_model_load(argv[1], nullptr, &model));
  check(torchrig_model_freeze(model));
  const auto wrap_in_c = [&] {
    torchrig_tensor* input = nullptr;
    check(torchrig_tensor_from_memory(row.data(), TORCHRIG_FLOAT32, 2, sizes.data(), nullptr,
                                      &input));
    return input;
  };
  const auto call_in_c = [&](const torchrig_tensor* input) {
    torchrig_tensor* output = nullptr;
    const torchrig_tensor_info* info = nullptr;
    check(torchrig_model_call(model, "forward", &input, 1, &output, 1, 0));
    check(torchrig_tensor_describe(output, &info));
    first = *static_cast<const float*>(info->data);
    check(torchrig_tensor_free(output));
  };

  const torch::Tensor kept_in_cpp = wrap_in_cpp();
  torchrig_tensor* kept_in_c = wrap_in_c();
  const std::map<std::string, std::function<void()>> sides{
      {"C++ kept", [&] { call_in_cpp(kept_in_cpp); }},
      {"C kept", [&] { call_in_c(kept_in_c); }},
      {"C++ new", [&] { call_in_cpp(wrap_in_cpp()); }},
      {"C new", [&] {
         torchrig_tensor* input = wrap_in_c();
         call_in_c(input);
         check(torchrig_tensor_free(input));
       }}};

  // The sides take short turns, so that a drift in the machine's speed hits them alike.
  constexpr int kCalls = 1000;
  std::map<std::string, std::vector<double>> times;
  nlohmann::json result;
  for (int turn = 0; turn < 40; ++turn) {
    for (const auto& side : sides) {
      times[side.first].push_back(milliseconds([&] {
        for (int i = 0; i < kCalls; ++i) side.second();
      }));
      result[side.first + " output"] = first;
    }
  }
  for (const auto& [name, series] : times) result[name] = median(series) * 1000 / kCalls;
  std::cout << result << '\n';
  check(torchrig_tensor_free(kept_in_c));
  check(torchrig_model_free(model));
  return 0;
}

}  // namespace bench_c_api
