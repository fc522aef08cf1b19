#include "tests/scenario/scenario.h"
#include "torchrig/core/values.h"

namespace {

// Adds a buffer under a dotted name, with the submodules that lead to it.
void add_buffer(torch::nn::Module& module, const std::string& name, const torch::Tensor& tensor) {
  const size_t dot = name.find('.');
  if (dot == std::string::npos) {
    module.register_buffer(name, tensor);
    return;
  }
  const std::string child = name.substr(0, dot);
  if (!module.named_children().contains(child))
    module.register_module(child, std::make_shared<torch::nn::Module>());
  const std::shared_ptr<torch::nn::Module> below = module.named_children()[child];
  add_buffer(*below, name.substr(dot + 1), tensor);
}

c10::IValue load_case(const c10::IValue& test) {
  using rig::detail::lookup;
  const std::string key = lookup(test, "key").toStringRef();
  const c10::IValue paths = lookup(test, "paths");
  const c10::IValue buffers = lookup(test, "module");
  rig::NamedTensors tensors;
  c10::List<std::string> notes;
  std::string error;
  try {
    if (buffers.isNone()) {
      const auto file = rig::TensorFile(paths.toListRef()[0].toStringRef()).select(key);
      for (const std::string& note : file.notes()) notes.push_back(note);
      tensors = file.read_all();
    } else {
      torch::nn::Module module;
      for (const auto& item : buffers.toGenericDict())
        add_buffer(module, item.key().toStringRef(), item.value().toTensor().clone());
      const rig::LoadOptions options{.strict = lookup(test, "strict").toBool(), .key = key};
      for (const c10::IValue& path : paths.toListRef()) {
        for (const std::string& note : rig::load(module, path.toStringRef(), options).notes)
          notes.push_back(note);
      }
      if (const c10::IValue out = lookup(test, "save_to"); !out.isNone())
        rig::save(module, out.toStringRef());
      tensors = rig::state_dict(module);
    }
  } catch (const std::exception& thrown) {
    error = thrown.what();
  }
  c10::Dict<std::string, torch::Tensor> named;
  for (const auto& item : tensors) named.insert(item.key(), item.value());
  return rig::detail::make_dict({{"tensors", named}, {"notes", notes}, {"error", error}});
}

}  // namespace

// in=FILE is a list of cases from torch.save, and out=FILE gets the "tensors", "notes" and "error"
// of each. A case has "paths", "key", "module", "strict" and "save_to". With no module, the first
// path is read. Otherwise all are loaded in turn into a module with those named buffers.
void load_files(const Args& args) {
  const auto results = rig::detail::make_list();
  const c10::IValue cases = rig::load_object(args.text("in"));
  for (const c10::IValue& test : cases.toListRef()) results.push_back(load_case(test));
  rig::save_object(results, args.text("out"));
}
