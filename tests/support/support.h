#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "tests/support/here.h"

namespace rig = torchrig;
namespace nn = torch::nn;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using torch::Tensor;

/// The message of the exception that `action` throws.
template <typename Exception = rig::Error, typename Action>
std::string error_of(const Action& action) {
  try {
    static_cast<void>(action());
  } catch (const Exception& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

/// The kind of the rig::Error that `action` throws.
template <typename Action>
std::optional<rig::Error::Kind> kind_thrown_by(const Action& action) {
  try {
    static_cast<void>(action());
  } catch (const rig::Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

inline testing::AssertionResult close(const Tensor& a, const Tensor& b, double tolerance = 1e-5) {
  if (!a.defined() || !b.defined()) return testing::AssertionFailure() << "a tensor is undefined";
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) {
    return testing::AssertionFailure()
           << c10::str(a.toString(), a.sizes(), " against ", b.toString(), b.sizes());
  }
  if (torch::allclose(a.cpu(), b.cpu(), tolerance, tolerance)) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "they differ by up to "
         << (a.cpu().to(torch::kDouble) - b.cpu().to(torch::kDouble)).abs().max().item<double>();
}

inline testing::AssertionResult same(const Tensor& a, const Tensor& b) {
  return close(a, b, 0);
}

inline testing::AssertionResult same_state(const rig::ModuleView& a, const rig::ModuleView& b,
                                           double tolerance = 0) {
  const auto theirs = rig::state_dict(b);
  for (const auto& item : rig::state_dict(a)) {
    if (auto result = close(*item, theirs[item.key()], tolerance); !result)
      return result << " in " << item.key();
  }
  return testing::AssertionSuccess();
}

inline size_t thread_count() {
  const std::filesystem::directory_iterator tasks("/proc/self/task");
  return std::distance(begin(tasks), end(tasks));
}

class Warnings {
 public:
  Warnings()
      : previous_(rig::set_warning_handler([this](const auto& text) { seen.push_back(text); })) {}
  ~Warnings() { rig::set_warning_handler(previous_); }
  std::vector<std::string> seen;

 private:
  rig::WarningHandler previous_;
};

class TempFolder {
 public:
  TempFolder() : path_(std::filesystem::temp_directory_path() / "torchrig-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) throw std::runtime_error("no temporary folder");
  }
  ~TempFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  std::filesystem::path operator/(const std::string& name) const {
    return std::filesystem::path(path_) / name;
  }

 private:
  std::string path_;
};

/// A module to hang any parameters, buffers and children on.
struct Bag : nn::Module {
  Tensor parameter(const std::string& name, const Tensor& tensor, bool trainable = true) {
    return register_parameter(name, tensor, trainable);
  }
};

struct LanguageModelImpl : nn::Module {
  LanguageModelImpl() { Module::to(here::device()); }
  Tensor forward(const Tensor& tokens) { return head(embed(tokens).tanh()); }
  nn::Embedding embed = register_module("embed", nn::Embedding(10, 4));
  nn::Linear head = register_module("head", nn::Linear(nn::LinearOptions(4, 10).bias(false)));
};
TORCH_MODULE(LanguageModel);

inline nn::Sequential make_mlp(uint64_t seed, int64_t width = 16, int64_t hidden_layers = 1) {
  here::manual_seed(seed);
  nn::Sequential net(nn::Linear(8, width), nn::Tanh());
  for (int64_t i = 1; i < hidden_layers; ++i)
    net->extend(*nn::Sequential(nn::Linear(width, width), nn::Tanh()));
  net->push_back(nn::Linear(width, 2));
  return here::placed(net);
}

/// Computes x @ weight.T + bias + offset, where offset is a buffer.
inline torch::jit::Module make_script(uint64_t seed) {
  here::manual_seed(seed);
  torch::jit::Module module("Affine");
  module.register_attribute("training", c10::BoolType::get(), true);
  module.register_parameter("weight", here::randn({2, 8}).requires_grad_(), false);
  module.register_parameter("bias", here::randn(2).requires_grad_(), false);
  module.register_buffer("offset", here::randn(2));
  module.define("def forward(self, x):\n  return x @ self.weight.t() + self.bias + self.offset\n");
  return module;
}
