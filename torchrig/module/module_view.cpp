#include "torchrig/module/module_view.h"

#include "torchrig/core/text.h"

namespace torchrig {

// Like a Tensor, a module is a handle: LibTorch's own const methods hand out its mutable state.
ModuleView::ModuleView(const torch::nn::Module* module)
    : native_(const_cast<torch::nn::Module*>(module)) {
  if (module == nullptr) detail::fail("The module is null. Construct it before passing it on.");
}

const void* ModuleView::identity() const {
  return script_ ? static_cast<const void*>(script_->_ivalue().get()) : native_;
}

std::string ModuleView::type_name() const {
  if (script_) return script_->type()->name().value_or("Module").name();
  std::string name = native_->name();
  name.resize(std::min(name.size(), name.find('<')));
  if (const size_t scope = name.rfind("::"); scope != std::string::npos) name.erase(0, scope + 2);
  if (name.size() > 4 && name.ends_with("Impl")) name.resize(name.size() - 4);
  return name;
}

bool ModuleView::is_training() const {
  // A frozen TorchScript module has no flag.
  return script_ ? script_->attr("training", false).toBool() : native_->is_training();
}

}  // namespace torchrig
