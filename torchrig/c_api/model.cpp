#include "torchrig/c_api/model.h"

#include <unordered_set>

#include <ATen/DeviceAccelerator.h>

#include "torchrig/c_api/options.h"
#include "torchrig/module/move.h"
#include "torchrig/module/state_dict.h"

namespace torchrig::c_api {
namespace {

// A file's main program may have another name. A folder of programs may have no main one.
bool has_forward(const Exported& net) {
  try {
    net->method("forward");
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::shared_ptr<Model> load_model(const char* path, const char* options) {
  ExportedOptions chosen;
  std::optional<at::Device> device;
  Options given(options);
  given.read("device", device);
  given.read("program", chosen.program);
  given.read("trust_native_code", chosen.trust_native_code);
  given.read("use_graph_gradients", chosen.use_graph_gradients);
  given.read("same_in_eval", chosen.same_in_eval);
  given.read("equal_weights_are_one", chosen.equal_weights_are_one);
  given.require_no_others();
  // As tensors name their devices: a GPU with its index, and the CPU without one.
  at::Device place = at::kCPU;
  if (device && !device->is_cpu())
    place = device->has_index() ? *device
                                : at::Device(device->type(), at::accelerator::getDeviceIndex());

  const Exported net = load_exported(path, chosen);
  move_to(net, place);
  return std::make_shared<Model>(net, place);
}

}  // namespace

Model::Model(Exported module, at::Device device) : net(std::move(module)), device(device) {
  enter(Mode::AsExported);
  const size_t method_count = net->method_names().size();
  for (size_t i = 0; i < method_count; ++i) method_names_.push_back((*methods_)[i].name().c_str());
  std::unordered_set<const void*> listed;
  const auto add = [&](const auto& named, std::vector<const char*>& names) {
    for (const auto& item : named) {
      if (!item.value().defined()) continue;
      const std::string& name = weights_.emplace(item.key(), item.value()).first->first;
      if (listed.insert(item.value().unsafeGetTensorImpl()).second) names.push_back(name.c_str());
    }
  };
  add(net->named_parameters(), parameter_names_);
  add(net->named_buffers(), buffer_names_);
  info_ = {method_names_.size(),    method_names_.data(), parameter_names_.size(),
           parameter_names_.data(), buffer_names_.size(), buffer_names_.data()};
}

void Model::enter(Mode mode) {
  if (!methods_by_mode_.contains(mode)) {
    std::deque<Method> methods;
    const std::vector<std::string> names = net->method_names();
    for (const std::string& name : names) methods.emplace_back(net, name);
    if (std::ranges::find(names, "forward") == names.end() && has_forward(net))
      methods.emplace_back(net, "forward");
    methods_by_mode_[mode].swap(methods);
  }
  methods_ = &methods_by_mode_[mode];
}

const Method& Model::method(const char* name) const {
  const std::string_view wanted = name == nullptr ? "forward" : name;
  const auto found = std::ranges::find(*methods_, wanted, &Method::name);
  if (found == methods_->end())
    fail("The model has no method ", quote(wanted), ", but ",
         detail::escape(detail::comma_list(net->method_names(), 20)),
         ". Name one of those, or give torchrig.export() inputs for this one.");
  return *found;
}

const at::Tensor& Model::weight(const std::string& name) const {
  const auto found = weights_.find(name);
  if (found == weights_.end())
    fail("The model has no parameter or buffer ", quote(name),
         ". torchrig_model_describe() lists them.");
  return found->second;
}

void Model::set_training(bool is_training) {
  if (is_training) require_unfrozen();
  net->train(is_training);
  enter(is_training ? Mode::Training : Mode::Eval);
}

void Model::freeze() {
  net->freeze();
  enter(Mode::Eval);
}

void Model::require_unfrozen() const {
  if (net->is_frozen())
    fail(
        "The model is frozen, so it has no gradients and cannot change. Load it again, and leave "
        "that one unfrozen.");
}

}  // namespace torchrig::c_api

using namespace torchrig::c_api;

torchrig_status torchrig_model_load(const char* path, const char* options, torchrig_model** model) {
  return guarded(__func__, [&] {
    torchrig_model*& made = result(model, "model");
    made = new torchrig_model{{}, load_model(required(path, "path"), options)};
  });
}

torchrig_status torchrig_model_describe(const torchrig_model* model,
                                        const torchrig_model_info** info) {
  return guarded(__func__, [&] {
    const torchrig_model_info*& found = result(info, "info");
    found = &checked(model, "model").shared->info();
  });
}

torchrig_status torchrig_model_signature(const torchrig_model* model, const char* method,
                                         const torchrig_signature** signature) {
  return guarded(__func__, [&] {
    const torchrig_signature*& found = result(signature, "signature");
    found = &checked(model, "model").shared->method(method).signature();
  });
}

torchrig_status torchrig_model_set_training(torchrig_model* model, int32_t is_training) {
  return guarded(__func__, [&] { checked(model, "model").shared->set_training(is_training != 0); });
}

torchrig_status torchrig_model_freeze(torchrig_model* model) {
  return guarded(__func__, [&] { checked(model, "model").shared->freeze(); });
}

torchrig_status torchrig_model_call(const torchrig_model* model, const char* method,
                                    const torchrig_tensor* const* inputs, size_t input_count,
                                    torchrig_tensor** outputs, size_t output_count,
                                    uint32_t flags) {
  return guarded(__func__, [&] {
    const auto places = results(outputs, output_count, "outputs", inputs, input_count);
    const auto given = required(inputs, input_count, "inputs");
    const Model& own = *checked(model, "model").shared;
    const bool records = is_recorded(flags);
    if (records) own.require_unfrozen();
    own.method(method).call({given, places, records, own.device, own.ddp ? &*own.ddp : nullptr});
  });
}

torchrig_status torchrig_model_weight(const torchrig_model* model, const char* name,
                                      torchrig_tensor** weight) {
  return guarded(__func__, [&] {
    torchrig_tensor*& made = result(weight, "weight");
    const at::Tensor& own = checked(model, "model").shared->weight(required(name, "name"));
    made = new torchrig_tensor(own, /*is_weight=*/true);
  });
}

torchrig_status torchrig_model_save(const torchrig_model* model, const char* path) {
  return guarded(__func__, [&] {
    const torchrig::Exported& net = checked(model, "model").shared->net;
    const std::filesystem::path file = required(path, "path");
    if (file.extension() == ".pt2") {
      net->save_program(file);
    } else {
      torchrig::save(net, file);
    }
  });
}

torchrig_status torchrig_model_load_weights(torchrig_model* model, const char* path) {
  return guarded(__func__, [&] {
    const Model& own = *checked(model, "model").shared;
    own.require_unfrozen();
    torchrig::load(own.net, required(path, "path"));
  });
}

torchrig_status torchrig_model_free(torchrig_model* model) {
  return free_handle(__func__, model, "model");
}
