#include <torch/library.h>

#include "tests/scenario/scenario.h"
#include "torchrig/core/values.h"

// The same operators as in tests/exported/test_graphs.py.
TORCH_LIBRARY(own, library) {
  library.def("scaled(Tensor x, float by=2.0) -> Tensor",
              [](const torch::Tensor& x, double by) { return x * by; });
  library.def("accumulate(Tensor(a!) total, Tensor x) -> ()",
              [](const torch::Tensor& total, const torch::Tensor& x) { total.add_(x); });
}

namespace {

using rig::detail::lookup;
using rig::detail::make_dict;

c10::IValue copy_of(const rig::NamedTensors& tensors, bool gradients = false) {
  const auto all = make_dict();
  for (const auto& item : tensors) {
    const torch::Tensor tensor = gradients ? item->grad() : *item;
    if (tensor.defined()) all.insert(item.key(), tensor.detach().clone());
  }
  return all;
}

// As loss_of() in tests/programs.py.
void add_losses(const c10::IValue& output, std::vector<torch::Tensor>& losses) {
  if (output.isGenericDict()) {
    for (const auto& entry : output.toGenericDict()) add_losses(entry.value(), losses);
  } else if (output.isTuple() || output.isList()) {
    for (const c10::IValue& item : rig::detail::items_of(output, "")) add_losses(item, losses);
  } else if (output.isTensor() && output.toTensor().requires_grad()) {
    losses.push_back(output.toTensor().to(torch::kFloat).sin().sum());
  }
}

std::vector<std::string> texts_in(const c10::IValue& list) {
  std::vector<std::string> texts;
  if (list.isNone()) return texts;
  for (const c10::IValue& item : list.toListRef()) texts.push_back(item.toStringRef());
  return texts;
}

// A loaded program, and what tests/programs.py asks of it.
class Subject {
 public:
  explicit Subject(const c10::IValue& test)
      : path_(lookup(test, "path").toStringRef()),
        net_(rig::load_exported(
            path_, {.load_weights = lookup(test, "load_weights").toBool(),
                    .program = lookup(test, "program").toStringRef(),
                    .trust_native_code = lookup(test, "trust").toBool(),
                    .use_graph_gradients = lookup(test, "use_graph_gradients").isBool(),
                    .same_in_eval = lookup(test, "same_in_eval").isBool(),
                    .equal_weights_are_one = lookup(test, "equal_weights_are_one").isBool(),
                    .disabled_passes = texts_in(lookup(test, "disabled_passes"))})) {}

  c10::IValue take(const c10::IValue& step) {
    const std::string action = lookup(step, "do").toStringRef();
    if (action == "call") return call(step);
    if (action == "describe") return describe();
    const std::string text = lookup(step, "text").toStringRef();
    if (action == "train") net_->submodule(text).train();
    if (action == "eval") net_->submodule(text).eval();
    if (action == "recompute") net_->recompute(text);
    if (action == "double") rig::move_to(net_, torch::kDouble);
    if (action == "bfloat16") rig::move_to(net_, torch::kBFloat16);
    if (action == "to") rig::move_to(net_, device_ = torch::Device(text));
    if (action == "freeze") net_->freeze();
    if (action == "merge") net_->merge_parametrizations();
    if (action == "graph") return net_->method(text).graph();
    if (action == "rows") return rig::detail::facts_of(*net_, at::kCPU).why_rows_may_mix;
    if (action == "kept_method") {
      const rig::ExportedMethod kept = (*ddp_)->method(text);
      return kept();
    }
    if (action == "load") rig::load(net_, text);
    if (action == "save") rig::save(net_, text);
    if (action == "save_program") net_->save_program(text);
    if (action == "lora")
      add_lora(text, lookup(step, "a").toTensor(), lookup(step, "b").toTensor());
    if (action == "sgd") torch::optim::SGD(net_->parameters(), 0.01).step();
    if (action == "ddp") ddp_ = std::make_unique<rig::Ddp<rig::ExportedImpl>>(rig::make_ddp(net_));
    if (action == "fully_shard")
      sharded_.emplace(
          rig::fully_shard(net_, {.block_bytes = 100, .sync_batch_norm = text != "local"}));
    if (action == "wrapped_sgd") {
      torch::optim::SGD sgd(net_->parameters(), 0.01);
      rig::Optimizer(sgd).step();
    }
    if (action == "pool") {
      rig::ModelPool pool({.device = device_, .capacity_bytes = std::stoll(text)});
      pooled_ = std::make_unique<rig::ModelHandle<rig::ExportedImpl>>(pool.add(net_, path_));
      return pooled_->plan().groups;
    }
    return {};
  }

 private:
  void add_lora(const std::string& layer, const torch::Tensor& a, const torch::Tensor& b) {
    net_->submodule(layer).register_parameter("a", a);
    net_->submodule(layer).register_parameter("b", b);
    net_->parametrize(layer + ".weight",
                      [a, b](const torch::Tensor& weight) { return weight + b.mm(a); });
  }

  c10::IValue forward(const c10::IValue& step) {
    const auto placed = [&](const c10::IValue& value) {
      return value.isTensor() ? value.toTensor().to(device_) : value;
    };
    std::vector<c10::IValue> args = rig::detail::items_of(lookup(step, "args"), "args");
    std::ranges::transform(args, args.begin(), placed);
    std::vector<rig::Named> named;
    for (const auto& entry : lookup(step, "kwargs").toGenericDict())
      named.push_back({entry.key().toStringRef(), placed(entry.value())});
    const rig::Autocast autocast(rig::parse_precision(lookup(step, "precision").toStringRef()));
    if (const std::string name = lookup(step, "method").toStringRef(); name != "forward") {
      if (sharded_) return sharded_->method(name)(args, named);
      if (pooled_) return pooled_->method(name)(args, named);
      return ddp_ ? ddp_->method(name)(args, named) : net_->method(name)(args, named);
    }
    if (sharded_) return (*sharded_)(args, named);
    return pooled_ ? (*pooled_)(args, named) : ddp_ ? (*ddp_)(args, named) : net_(args, named);
  }

  c10::IValue call(const c10::IValue& step) {
    torch::manual_seed(1);
    // A file of tensors need not keep their strides.
    for (const c10::IValue& place : lookup(step, "by_column").toListRef()) {
      const torch::Tensor input =
          lookup(step, "args").toTupleRef().elements()[place.toInt()].toTensor();
      input.set_(input.t().contiguous().t());
    }
    if (pooled_) return make_dict({{"output", forward(step)}});
    net_->zero_grad();
    if (lookup(step, "by_input").toBool())
      lookup(step, "args").toTupleRef().elements()[0].toTensor().requires_grad_();
    const bool infers = lookup(step, "infer").toBool();
    c10::IValue output = [&] {
      const c10::InferenceMode mode(infers);
      return forward(step);
    }();
    // As forces are trained: the loss is on the gradient of the output by the first input.
    if (lookup(step, "by_input").toBool()) {
      const torch::Tensor input = lookup(step, "args").toTupleRef().elements()[0].toTensor();
      output = torch::autograd::grad({output.toTensor().sum()}, {input}, {}, true, true)[0];
    }
    std::vector<torch::Tensor> losses;
    if (!infers) add_losses(output, losses);
    if (!losses.empty()) torch::stack(losses).sum().backward();
    return make_dict(
        {{"output", output},
         {"args", lookup(step, "args")},
         {"gradients", sharded_ ? make_dict() : copy_of(net_->named_parameters(), true)},
         {"buffers", copy_of(net_->named_buffers())}});
  }

  c10::IValue describe() const {
    const auto modules = make_dict();
    for (const auto& item : net_->named_modules())
      modules.insert(item.key(),
                     std::tuple(rig::ModuleView(*item).type_name(), (*item)->is_training()));
    const auto parameters = make_dict();
    for (const auto& item : net_->named_parameters())
      parameters.insert(item.key(), item->requires_grad());
    const std::vector<std::string> methods = net_->method_names();
    return make_dict({{"modules", modules},
                      {"methods", methods},
                      {"parameters", parameters},
                      {"state_dict", rig::state_dict(net_).keys()},
                      {"ties", rig::find_ties(net_)},
                      {"signature", net_->method(methods[0]).signature()}});
  }

  std::string path_;
  rig::Exported net_;
  torch::Device device_ = torch::kCPU;
  std::unique_ptr<rig::Ddp<rig::ExportedImpl>> ddp_;
  std::optional<rig::FullySharded<rig::ExportedImpl>> sharded_;
  std::unique_ptr<rig::ModelHandle<rig::ExportedImpl>> pooled_;
};

template <typename Function>
c10::IValue or_error(const Function& function) {
  try {
    return function();
  } catch (const std::exception& error) {
    return make_dict({{"error", rig::detail::reason(error)}});
  }
}

}  // namespace

// in=FILE is a list of cases from tests/programs.py, and out=FILE gets what each of their steps
// gave, and their warnings. With ranks=1, RANK in those names stands for this rank.
void run_exported(const Args& args) {
  std::optional<rig::World> world;
  if (args.flag("ranks")) world.emplace(rig::WorldOptions{.device_type = torch::kCPU});
  const auto own = [&](std::string path) {
    return world ? path.replace(path.rfind("RANK"), 4, std::to_string(world->rank())) : path;
  };
  const auto results = rig::detail::make_list();
  for (const c10::IValue& test : rig::load_object(own(args.text("in"))).toListRef().vec()) {
    c10::List<std::string> warnings;
    rig::set_warning_handler([warnings](const std::string& text) { warnings.push_back(text); });
    const c10::IValue steps = or_error([&] {
      std::optional<rig::CpuTuning> stock;
      if (!lookup(test, "compiled").isBool())
        stock.emplace(rig::CpuOptions{.keep_freed_memory = false, .fast_kernels = false});
      Subject subject(test);
      const auto taken = rig::detail::make_list();
      for (const c10::IValue& step : lookup(test, "steps").toListRef())
        taken.push_back(or_error([&] { return subject.take(step); }));
      return c10::IValue(taken);
    });
    results.push_back(make_dict({{"steps", steps}, {"warnings", warnings}}));
  }
  rig::save_object(results, own(args.text("out")));
}
