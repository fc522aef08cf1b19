#include "torchrig/exported/call_form.h"

namespace torchrig::detail {

CallForm::CallForm(const Structure& given, const std::vector<std::string>& names,
                   Structure returned, const Pt2Archive& archive)
    : returned_(std::move(returned)) {
  if (given.children.size() != 2 || given.children[0].kind != Structure::Kind::Tuple ||
      given.children[1].kind != Structure::Kind::Dict ||
      !std::ranges::all_of(given.children[1].keys, &c10::IValue::isString))
    archive.damaged("its inputs are not arguments and keywords");
  for (const Structure& argument : given.children[0].children) {
    const size_t i = parameters_.size();
    names_.push_back(i < names.size() ? names[i] : concat("args_", i));
    parameters_.push_back(argument);
  }
  const Structure& keywords = given.children[1];
  for (const c10::IValue& key : keywords.keys) names_.push_back(key.toStringRef());
  parameters_.insert(parameters_.end(), keywords.children.begin(), keywords.children.end());
}

std::vector<std::string> CallForm::input_names() const {
  std::vector<std::string> names;
  for (size_t i = 0; i < names_.size(); ++i) parameters_[i].name_leaves(names_[i], names);
  return names;
}

std::vector<std::string> CallForm::output_names() const {
  std::vector<std::string> names;
  returned_.name_leaves(returned_.kind == Structure::Kind::Dict ? "" : "output", names);
  return names;
}

template <typename... Parts>
void CallForm::reject(const Parts&... parts) const {
  fail(parts..., ". It was exported as forward(", escape(comma_list(names_, 50)), ").");
}

std::vector<c10::IValue> CallForm::flatten(const ExportedArguments& arguments,
                                           const std::vector<ExportedValue>& inputs) const {
  const auto& [positional, named, flat] = arguments;
  if (flat && flat->values.size() != inputs.size())
    reject("The program takes ", inputs.size(), " values, but was given ", flat->values.size());
  if (flat) return flat->values;
  if (positional.size() > names_.size())
    reject("The program takes ", names_.size(), " inputs, but was given ", positional.size());
  std::vector<const c10::IValue*> given(names_.size());
  for (size_t i = 0; i < positional.size(); ++i) given[i] = &positional[i];
  for (const auto& [name, value] : named) {
    const auto found = std::ranges::find(names_, name);
    if (found == names_.end()) reject("The program has no input ", quote(name));
    if (std::exchange(given[found - names_.begin()], &value) != nullptr)
      reject("The program was given its input ", quote(name), " twice");
  }
  std::vector<c10::IValue> leaves;
  leaves.reserve(inputs.size());
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i] != nullptr) {
      parameters_[i].flatten(*given[i], names_[i], leaves);
      continue;
    }
    for (const ExportedValue& input :
         std::span(inputs).subspan(leaves.size(), parameters_[i].leaf_count)) {
      if (!input.fixed) reject("The program was not given its input ", quote(names_[i]));
      leaves.push_back(*input.fixed);
    }
  }
  return leaves;
}

}  // namespace torchrig::detail
