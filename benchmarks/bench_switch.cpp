// Our side of bench_switch.py: bench switch resnet50|bert|distilgpt2|pool FOLDER.

#include <fcntl.h>
#include <malloc.h>

#include <iostream>
#include <thread>

#include <nlohmann/json.hpp>
#include <torch/torch.h>
#include <torchrig/torchrig.h>

#include "benchmarks/device.h"
#include "benchmarks/measure.h"
#include "benchmarks/sides.h"
#include "examples/models/gpt2.h"
#include "examples/models/resnet.h"
#include "torchrig/io/file.h"

namespace bench_switch {

namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Clock = std::chrono::steady_clock;
constexpr int kRuns = 3;

at::Device device() {
  return wanted_device_type() == at::kCPU ? at::Device(at::kCPU)
                                          : at::Device(wanted_device_type(), 0);
}

double time_on_device(const std::function<void()>& work) {
  finish_work_on(device());
  return milliseconds([&] {
    work();
    finish_work_on(device());
  });
}

void set_cached(const fs::path& path, bool cached) {
  const rig::detail::InputFile file(path);
  ::fsync(file.descriptor());
  if (!cached) ::posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  for (uint64_t at = 0; cached && at < file.size(); at += 1 << 20)
    file.read(at, std::min<uint64_t>(1 << 20, file.size() - at));
}

double median_after(const std::function<void()>& prepare, const std::function<void()>& work) {
  std::vector<double> times(kRuns);
  for (double& time : times) {
    prepare();
    time = time_on_device(work);
  }
  return median(times);
}

template <typename Make>
json switches(const Make& make, const fs::path& folder, const rig::LoadOptions& options) {
  const fs::path published = folder / "model.safetensors";
  const fs::path pack = folder / "model.pack";
  const torch::Tensor input =
      rig::TensorFile(folder / "input.safetensors").read("input").to(device());
  const auto resident = rig::detail::hold_module(make());
  rig::load(*resident, published, options);
  rig::move_to(*resident, device());
  const rig::NoGradEvaluation eval(*resident);
  const auto direct = [&] {
    const c10::InferenceMode inference;
    return c10::IValue(rig::detail::call_forward(*resident, input)).toTensor();
  };
  const torch::Tensor expected = direct();
  json result = {{"mean", expected.abs().mean().item<double>()}};

  for (const std::string side :
       {"published", "pack", device().is_cpu() ? "mapped pack" : "host memory"}) {
    const fs::path& path = side == "published" ? published : pack;
    rig::ModelPool pool({.device = device(),
                         .capacity_bytes = 600 << 20,
                         .map_cached_files = side == "mapped pack"});
    const auto model = pool.add(make(), path,
                                {.keep_in_host_memory = side == "host memory",
                                 .load = side == "published" ? options : rig::LoadOptions()});
    torch::Tensor output;
    const auto call = [&] { output = c10::IValue(model(input)).toTensor(); };
    for (int i = 0; i < 3; ++i) call();
    if (side == "published") rig::write_pack(*resident, pack, model.plan());
    for (const bool warm : {false, true}) {
      const auto switch_away = [&] {
        model.evict();
        set_cached(path, warm);
      };
      const std::string cache = warm ? " warm" : " cold";
      result[side + cache] = median_after(switch_away, call);
      if (!output.equal(expected))
        throw rig::Error("The pool's output differs from the resident model's.");
      if (side != "pack") continue;
      result["read" + cache] = median_after(switch_away, [&] { model.pin(); });
      result["load, then run" + cache] = median_after([&] { set_cached(published, warm); },
                                                      [&] {
                                                        rig::load(*resident, published, options);
                                                        direct();
                                                      });
    }
    if (side != "pack") continue;
    std::vector<double> direct_times(7);
    std::vector<double> ratios;
    ratios.reserve(direct_times.size());
    for (double& time : direct_times)
      ratios.push_back(time_on_device(call) / (time = time_on_device([&] { output = direct(); })));
    result["resident"] = median(direct_times);
    result["pool ratio"] = median(ratios);
  }
  return result;
}

// From a request to the start of its forward pass, while training runs.
json preemption() {
  rig::ModelPool pool({.device = device(), .capacity_bytes = 1 << 20});
  const auto model = pool.add(torch::nn::Linear(64, 64));
  ResNet learner(18);
  rig::move_to(learner, device());
  torch::optim::SGD sgd(learner->parameters(), 1e-3);
  auto training = pool.train(learner, [&](int64_t) {
    sgd.zero_grad();
    learner(torch::randn({2, 3, 112, 112}, device())).square().mean().backward();
    sgd.step();
  });
  std::vector<double> delays(101);
  for (double& delay : delays) {
    std::this_thread::sleep_for(std::chrono::milliseconds(13));
    const auto asked = Clock::now();
    const auto started = model.run([](auto&) { return Clock::now(); });
    delay = std::chrono::duration<double, std::milli>(started - asked).count();
  }
  return {{"delay", median(delays)}, {"worst delay", std::ranges::max(delays)}};
}

// Models of ten times the arena in all.
json memory(const fs::path& folder) {
  const torch::Tensor input = rig::TensorFile(folder / "input.safetensors").read("input");
  const auto make = [] {
    const rig::SkipInit scope;
    return ResNet(50);
  };
  const auto peak_of = [](const std::function<void()>& work) {
    ::malloc_trim(0);
    rig::release_cached_memory();
    reset_peak_memory();
    const double idle = memory_mib("VmRSS");
    work();
    return memory_mib("VmHWM") - idle;
  };
  auto resident = make();
  rig::load(resident, folder);
  const rig::Evaluation scope(resident);
  resident(input);
  const double activations = peak_of([&] {
    for (int i = 0; i < 5; ++i) resident(input);
  });
  // The arena's pages are first touched by the calls.
  rig::ModelPool pool({.capacity_bytes = 200 << 20});
  std::vector<rig::ModelHandle<ResNetImpl>> models;
  while (models.size() < 21) models.push_back(pool.add(make(), folder));
  const double used = peak_of([&] {
    for (const auto& model : models) model(input);
  });
  return {{"arena_mib", 200}, {"activations_mib", activations}, {"used_mib", used}};
}

json measure(const std::string& name, const fs::path& folder) {
  if (name == "pool") {
    json result = device().is_cpu() ? memory(folder) : json::object();
    result.update(preemption());
    return result;
  }
  if (name == "bert")
    return switches(
        [&] { return rig::load_exported(folder / "model.pt2", {.load_weights = false}); }, folder,
        {});
  const auto skipping = [](auto make) {
    return [make] {
      const rig::SkipInit scope;
      return make();
    };
  };
  if (name == "resnet50") return switches(skipping([] { return ResNet(50); }), folder, {});
  return switches(skipping([] { return Gpt2(); }), folder, Gpt2Impl::load_options());
}

}  // namespace

int run(char** argv) {
  const rig::CpuTuning tuning;
  std::cout << measure(argv[1], argv[2]) << '\n';
  return 0;
}

}  // namespace bench_switch
