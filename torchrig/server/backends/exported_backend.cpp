// A program from torch.export, which states its signature and its writes.

#include <ATen/ATen.h>

#include "torchrig/core/storage.h"
#include "torchrig/exported/exported.h"
#include "torchrig/pool/script_state.h"
#include "torchrig/server/backends/backend.h"

namespace torchrig::detail {
namespace {

// A number travels as a tensor of one.
ServedTensor served_tensor(const ExportedValue& value) {
  ServedTensor served{value.name, value.dtype};
  for (const ExportedSize& size : value.shape)
    served.shape.push_back(size.is_dynamic() ? -1 : size.min);
  if (!value.is_tensor) served.shape = {1};
  return served;
}

class ExportedBackend : public Backend {
 public:
  ExportedBackend(const ProgramFile& file, at::Device device, bool same_in_eval)
      : Backend(device),
        net_(load_exported(file.path, {.load_weights = false, .same_in_eval = same_in_eval})) {}

  ModuleView module() const override { return net_; }

  std::vector<MethodFacts> prepare() override {
    Tensors own = persistent_tensors(ModuleTree(net_));
    std::vector<MethodFacts> all;
    const std::vector<std::string> names = net_->method_names();
    for (const std::string& name : names) {
      MethodFacts& facts = all.emplace_back(name);
      try {
        describe(facts, name, own);
      } catch (const Error& error) {
        if (names.size() == 1) throw;
        facts.problem = reason_for_clients(error);
      }
    }
    try {
      net_->method("forward");
      const auto forward = std::ranges::find(all, "forward", &MethodFacts::name);
      (forward != all.end() ? *forward : all[0]).is_main = true;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): methods are then asked for by name.
    }
    watch_ = WriteWatch(own);
    return all;
  }

  void check(const std::string& name, const TensorsByName& inputs) const override {
    const ExportedMethod& method = methods_.at(name).method;
    FlatInputs flat = flat_inputs(method, inputs, at::kCPU);
    flat.only_checks = true;
    try {
      method(std::move(flat));
    } catch (const Error& error) {
      bad_request(error.what());
    }
  }

 private:
  struct Method {
    ExportedMethod method;
    Tensors written;
  };

  void describe(MethodFacts& facts, const std::string& name, Tensors& own) {
    const ExportedMethod method = net_->method(name);
    ExportedFacts stated = facts_of(*net_, device_, name);
    std::ranges::move(stated.constants, std::back_inserter(own));
    for (const at::Tensor& tensor : stated.written) {
      if (place_in_state(tensor) == state_.size()) state_.push_back(tensor);
    }
    facts.has_types = true;
    facts.writes = !stated.written.empty();
    facts.why_rows_may_mix = stated.why_rows_may_mix;
    facts.skips_padding = stated.skips_padding;
    for (const ExportedValue& input : method.inputs()) {
      if (input.fixed) continue;
      facts.inputs.push_back({served_tensor(input)});
      const bool has_rows = input.is_tensor && !input.shape.empty() && input.shape[0].is_dynamic();
      facts.most_rows = std::min(facts.most_rows, has_rows ? input.shape[0].max : 1);
    }
    for (const ExportedValue& output : method.outputs()) {
      if (!output.fixed) facts.outputs.push_back(served_tensor(output));
    }
    methods_.emplace(facts.name, Method{method, std::move(stated.written)});
  }

  size_t place_in_state(const at::Tensor& tensor) const {
    return std::ranges::find_if(state_,
                                [&](const at::Tensor& each) {
                                  return each.is_same(tensor) || on_one_storage(each, tensor);
                                }) -
           state_.begin();
  }

  static FlatInputs flat_inputs(const ExportedMethod& method, const TensorsByName& inputs,
                                at::Device device) {
    FlatInputs flat;
    for (const ExportedValue& input : method.inputs()) {
      const at::Tensor* given = find_tensor(inputs, input.name);
      if (!input.fixed && given == nullptr)
        bad_request("The request lacks the input ", quote(input.name), '.');
      flat.values.push_back(input.fixed       ? *input.fixed
                            : input.is_tensor ? c10::IValue(given->to(device))
                                              : given->item());
    }
    return flat;
  }

  TensorsByName run(const BackendCall& call) override {
    const auto& [method, written] = methods_.at(call.method);
    FlatInputs flat = flat_inputs(method, call.inputs, device_);
    if (call.own_state != nullptr) {
      Tensors& own = *call.own_state;
      if (own.empty()) std::ranges::transform(state_, std::back_inserter(own), copy_of_storage);
      for (at::Tensor& each : own) each = each.to(device_);
      flat.substitute = [&](at::Tensor& weight) {
        if (const size_t place = place_in_state(weight); place < state_.size())
          weight = same_view_in(own.at(place), weight);
      };
    } else if (!written.empty()) {
      if (!call.before_write) throw WritesToItself();
      std::ranges::for_each(written, std::cref(call.before_write));
    }
    const c10::IValue results = method(std::move(flat));
    TensorsByName outputs;
    for (size_t i = 0; i < method.outputs().size(); ++i) {
      const ExportedValue& output = method.outputs()[i];
      if (output.fixed) continue;
      for (auto& entry : outputs_in(results.toTupleRef().elements()[i]))
        outputs.emplace_back(output.name, std::move(entry.second));
    }
    for (size_t i = 0; call.own_state != nullptr && i < call.own_state->size(); ++i)
      (*call.own_state)[i] = (*call.own_state)[i].cpu();
    return watch_.with_copies_of_own(std::move(outputs));
  }

  Exported net_;
  std::map<std::string, Method> methods_;
  /// A tensor in each storage that any method writes to.
  Tensors state_;
  WriteWatch watch_;
};

}  // namespace

std::unique_ptr<Backend> load_exported_backend(const ProgramFile& file, at::Device device,
                                               bool same_in_eval) {
  return std::make_unique<ExportedBackend>(file, device, same_in_eval);
}

}  // namespace torchrig::detail
