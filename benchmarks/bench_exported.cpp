// Our side of bench_exported.py: bench exported frozen|unfrozen FILE SECONDS, generate|switch FILE,
// cosine|divergence FOLDER, or roofline.

#include <iostream>

#include <ATen/Parallel.h>
#include <nlohmann/json.hpp>
#include <torchrig/torchrig.h>

#include "benchmarks/measure.h"
#include "benchmarks/sides.h"
#include "torchrig/cpu/processor.h"

namespace bench_exported {
namespace {

double least_milliseconds(int runs, const std::function<void()>& work) {
  double least = INFINITY;
  for (int i = 0; i < runs; ++i) least = std::min(least, milliseconds(work));
  return least;
}

// The best that all threads do on products that stay in their caches, and on reading memory.
nlohmann::json roofline() {
  constexpr int64_t kRows = 64;
  constexpr int64_t kColumns = 1536;
  constexpr int64_t kDepth = 512;
  constexpr int kRepeats = 10;
  const auto set = rig::detail::instruction_set();
  const auto kernel = set ? rig::detail::product_kernel(*set) : nullptr;
  if (kernel == nullptr) throw std::runtime_error("torchrig has no kernels for this processor.");
  const int threads = at::get_num_threads();
  const at::Tensor weights = at::ones({kDepth});
  const at::Tensor out = at::empty({threads, kRows, kColumns});
  const double products = least_milliseconds(20, [&] {
    at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t /*end*/) {
      for (int i = 0; i < kRepeats; ++i) {
        kernel({.rows = kRows,
                .columns = kColumns,
                .depth = kDepth,
                .left = {weights.data_ptr<float>(), 0, 1},
                .right = {weights.data_ptr<float>(), 1, 0},
                .out = out[thread].data_ptr<float>(),
                .out_stride = kColumns,
                .streamed = rig::detail::Streamed::kRightByColumns});
      }
    });
  });
  const at::Tensor memory = at::ones({1 << 27});
  return {{"flops_a_ms", 2.0 * threads * kRepeats * kRows * kColumns * kDepth / products},
          {"bytes_a_ms", static_cast<double>(memory.nbytes()) /
                             least_milliseconds(10, [&] { static_cast<void>(memory.sum()); })}};
}

nlohmann::json measure(const std::string& way, const std::filesystem::path& path, double seconds) {
  const rig::NamedTensors given = rig::load_tensors(path.parent_path() / "inputs.safetensors");
  std::vector<c10::IValue> inputs;
  inputs.reserve(given.size());
  for (size_t i = 0; i < given.size(); ++i) inputs.emplace_back(given[std::to_string(i)].clone());
  const at::Tensor expected =
      rig::load_tensors(path.parent_path() / "expected.safetensors")["output"];
  auto net = rig::load_exported(path);
  if (way == "frozen") net->freeze();
  const c10::InferenceMode inference(way != "frozen");
  const auto call = [&] { return net(inputs).toTensor(); };
  nlohmann::json result{
      {"error", ((call() - expected).abs().max() / expected.abs().max()).item<double>()}};
  std::vector<double> times;
  for (double total = 0; seconds > 0 && (total < 1000 * seconds || times.size() < 5);)
    total += times.emplace_back(milliseconds(call));
  if (!times.empty()) result["ms"] = median({times.begin() + std::ssize(times) / 5, times.end()});
  return result;
}

// The first call of a model in a pool, which runs while its weights arrive.
nlohmann::json switch_to(const std::filesystem::path& path) {
  const rig::NamedTensors given = rig::load_tensors(path.parent_path() / "inputs.safetensors");
  rig::ModelPool pool({.capacity_bytes = 1 << 30});
  const auto model = pool.add(rig::load_exported(path, {.load_weights = false}), path);
  return {{"ms", milliseconds([&] { model(given["0"], given["1"]); })}};
}

// The least cosine of a sentence's mean embedding in int8 with that in float32.
nlohmann::json least_cosine(const std::filesystem::path& folder) {
  const auto exact = rig::load_exported(folder / "model.pt2")->freeze();
  const auto rounded = rig::load_exported(folder / "int8.pt2")->freeze();
  double least = 1;
  for (const auto& sentence : rig::load_tensors(folder / "sentences.safetensors")) {
    const auto embed = [&](const rig::Exported& net) {
      return net(*sentence, at::ones_like(*sentence)).toTensor().mean(1);
    };
    least = std::min(least, at::cosine_similarity(embed(exact), embed(rounded)).item<double>());
  }
  return {{"cosine", least}};
}

// A decoder of peers/text.py, with its cache.
class Decoding {
 public:
  static constexpr int64_t kPrompt = 16;

  explicit Decoding(const std::filesystem::path& path)
      : text(rig::load_tensors(path.parent_path() / "text.safetensors")["tokens"]),
        net_(rig::load_exported(path)->freeze()) {}

  at::Tensor start() { return take(net_->method("start")(text.slice(1, 0, kPrompt))); }
  at::Tensor step(const at::Tensor& token) {
    return take(net_->method("step")(token.view({1, 1}), cache_));
  }

  const at::Tensor text;

 private:
  at::Tensor take(const c10::IValue& result) {
    cache_ = result.toTupleRef().elements()[1];
    return result.toTupleRef().elements()[0].toTensor();
  }

  rig::Exported net_;
  c10::IValue cache_;
};

nlohmann::json generate(const std::filesystem::path& path) {
  const c10::InferenceMode inference;
  Decoding decoding(path);
  double each = 0;
  for (const int count : {4, 64}) {
    each = milliseconds([&] {
             at::Tensor logits = decoding.start();
             for (int i = 1; i < count; ++i) logits = decoding.step(logits.argmax());
           }) /
           count;
  }
  return {{"ms", each}};
}

// The mean KL divergence of the next token's distribution in int8 from that in float32, on real
// text.
nlohmann::json mean_divergence(const std::filesystem::path& folder) {
  std::vector<at::Tensor> logs;
  for (const char* name : {"model.pt2", "int8.pt2"}) {
    Decoding decoding(folder / name);
    std::vector<at::Tensor> all{decoding.start()};
    for (int64_t i = Decoding::kPrompt; i < decoding.text.size(1); ++i)
      all.push_back(decoding.step(decoding.text[0][i]));
    logs.push_back(at::stack(all).log_softmax(1));
  }
  return {{"divergence", (logs[0].exp() * (logs[0] - logs[1])).sum(1).mean().item<double>()}};
}

}  // namespace

int run(char** argv) {
  const rig::CpuTuning tuning;
  const std::string way = argv[1];
  const nlohmann::json result = way == "roofline"     ? roofline()
                                : way == "cosine"     ? least_cosine(argv[2])
                                : way == "divergence" ? mean_divergence(argv[2])
                                : way == "switch"     ? switch_to(argv[2])
                                : way == "generate"   ? generate(argv[2])
                                                      : measure(way, argv[2], std::stod(argv[3]));
  std::cout << result << '\n' << std::flush;
  return 0;
}

}  // namespace bench_exported
