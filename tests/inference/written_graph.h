#pragma once

#include "tests/support/support.h"
#include "torchrig/core/intercept.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/exported/compiled_program.h"
#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/passes.h"
#include "torchrig/inference/compilation.h"
#include "torchrig/inference/fused_operators.h"

/// A graph that is written a line at a time. Each line runs at once, which gives its result's type.
class WrittenGraph {
 public:
  /// A value's name in the text.
  using Name = std::string;

  WrittenGraph() { rig::detail::fused_node("fused_linear"); }

  Name input(const Tensor& tensor, bool is_weight = false) {
    inputs_.push_back(tensor);
    const Name name = keep(tensor.clone());
    header_ += (header_.empty() ? "" : ", ") + typed(name) + (is_weight ? " persistent" : "");
    return name;
  }

  /// Random, and of a size that keeps a product's terms near 1.
  Name weight(at::IntArrayRef sizes) {
    const Tensor values = torch::randn(sizes);
    return input(values / std::sqrt(values.numel() / sizes[0]), true);
  }

  /// The parts are joined into a call, such as "aten::relu(%v0)".
  template <typename... Parts>
  Name add(const Parts&... parts) {
    const std::string call = rig::detail::concat(parts...);
    std::string all;
    std::vector<Tensor> given;
    for (const auto& [name, tensor] : values_) {
      all += (all.empty() ? "" : ", ") + name + ": tensor";
      given.push_back(tensor);
    }
    const Name name = keep(
        interpreted("graph(" + all + ") {\n%r: tensor = " + call + "\nreturn %r\n}", given)[0]);
    body_ += typed(name) + " = " + call + '\n';
    return name;
  }

  const Tensor& operator[](const Name& name) const { return values_.at(name); }
  void give(const Name& name) { outputs_ += (outputs_.empty() ? "" : ", ") + name; }
  std::vector<Tensor>& inputs() { return inputs_; }
  std::string text() const {
    return "graph(" + header_ + ") {\n" + body_ + "return " + outputs_ + "\n}";
  }

  std::vector<Tensor> interpreted() const { return interpreted(text(), copies()); }

  std::vector<Tensor> compiled(const std::vector<std::string>& without = {}) {
    Recorder recorder(called_);
    rig::detail::ParsedGraph parsed = rig::detail::parse_graph(text());
    const rig::detail::CompiledProgram program(std::move(parsed.graph), parsed.values,
                                               std::make_shared<rig::detail::Layers>(), {false},
                                               without);
    const std::vector<Tensor> given = copies();
    const rig::detail::InterceptScope scope(recorder);
    return tensors(program.run({given.begin(), given.end()}));
  }

  /// The outputs for these inputs, which may require gradients.
  std::vector<Tensor> trained(const std::vector<Tensor>& given, bool fuses) {
    Recorder recorder(called_);
    const rig::detail::InterceptScope scope(recorder);
    return interpreted(text(), given, fuses);
  }

  /// The operators of the last compiled or trained call, in order.
  const std::string& called() const { return called_; }

  testing::AssertionResult compiles_to_the_same() {
    const std::vector<Tensor> expected = interpreted();
    const std::vector<Tensor> found = compiled();
    for (size_t i = 0; i < expected.size(); ++i) {
      if (found[i].sizes() != expected[i].sizes() ||
          (expected[i].is_contiguous() && !found[i].is_contiguous()) ||
          !found[i].allclose(expected[i], 2e-4, 5e-5, true)) {
        return testing::AssertionFailure()
               << "output " << i << " is off by " << (found[i] - expected[i]).abs().max().item()
               << ", with the strides " << found[i].strides() << ", after " << called_ << " in\n"
               << text();
      }
    }
    return testing::AssertionSuccess();
  }

 private:
  struct Recorder : rig::detail::Interceptor {
    explicit Recorder(std::string& to) : names(to) { names.clear(); }
    void intercept(rig::detail::OperatorCall& call) override {
      if (!names.empty()) names += ' ';
      names += call.schema().name().substr(call.schema().name().find(':') + 2);
      call.proceed();
    }
    std::string& names;
  };

  static std::vector<Tensor> tensors(const std::vector<c10::IValue>& values) {
    std::vector<Tensor> all;
    all.reserve(values.size());
    for (const c10::IValue& value : values) all.push_back(value.toTensor());
    return all;
  }

  static std::vector<Tensor> interpreted(const std::string& text, const std::vector<Tensor>& given,
                                         bool fuses = false) {
    using namespace rig::detail;
    ParsedGraph parsed = parse_graph(text);
    if (fuses) compile_for_training(parsed.graph, parsed.values, {});
    const CallSetting setting{std::make_shared<Graph>(std::move(parsed.graph)),
                              std::make_shared<Layers>(),
                              parsed.values.size(),
                              at::kCPU,
                              {false}};
    return tensors(interpret(std::make_shared<CallSetting>(setting), {given.begin(), given.end()}));
  }

  std::vector<Tensor> copies() const {
    std::vector<Tensor> all;
    all.reserve(inputs_.size());
    for (const Tensor& input : inputs_) all.push_back(input.clone());
    return all;
  }

  Name keep(const Tensor& tensor) {
    return values_.emplace("%v" + std::to_string(values_.size()), tensor).first->first;
  }

  std::string typed(const Name& name) const {
    const Tensor& tensor = values_.at(name);
    const std::string strides = rig::detail::concat(tensor.strides());
    return rig::detail::concat(
        name, ": ", rig::detail::dtype_name(tensor.scalar_type()), tensor.sizes(),
        tensor.is_contiguous() ? "" : '{' + strides.substr(1, strides.size() - 2) + '}');
  }

  std::map<Name, Tensor> values_;
  std::vector<Tensor> inputs_;
  std::string header_;
  std::string body_;
  std::string outputs_;
  std::string called_;
};
