#include "torchrig/server/served_model.h"

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/core/values.h"

namespace torchrig::detail {
namespace {

bool fits_served(const at::Tensor& tensor, const ServedTensor& served) {
  return tensor.scalar_type() == served.dtype &&
         std::ranges::equal(tensor.sizes(), served.shape, [](int64_t size, int64_t wanted) {
           return wanted < 0 || size == wanted;
         });
}

std::string describe_served(at::ScalarType dtype, at::IntArrayRef shape) {
  return concat(datatype_name(dtype).empty() ? dtype_name(dtype) : datatype_name(dtype), ' ',
                shape);
}

void add_outputs(const c10::IValue& value, const std::string& name, TensorsByName& all) {
  const std::string own = name.empty() ? "output" : name;
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    all.emplace_back(own, plain_cpu(tensor.layout() == at::kStrided ? tensor : tensor.to_dense()));
  } else if (value.isInt() || value.isDouble() || value.isBool()) {
    all.emplace_back(own, at::full({1}, value.toScalar(), value.toScalar().type()));
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict())
      add_outputs(entry.value(), concat(name, name.empty() ? "" : ".", entry.key()), all);
  } else if (value.isTuple() || value.isList()) {
    size_t i = 0;
    for (const c10::IValue& item : items_of(value, ""))
      add_outputs(item, concat(own, '.', i++), all);
  }
}

}  // namespace

Tensors ServedModel::arrange(const TensorsByName& given) const {
  const std::vector<ServedTensor>& wanted = signature.inputs;
  const auto reject = [&](const char* fault, const std::string& name, const char* more = "") {
    std::vector<std::string> all;
    all.reserve(wanted.size());
    for (const auto& [own, dtype, shape] : wanted)
      all.push_back(quote(own) + (has_types ? " as " + describe_served(dtype, shape) : ""));
    bad_request("The request ", fault, quote(name), more, ". The model takes ", comma_list(all, 50),
                '.');
  };
  Tensors inputs(wanted.size());
  for (const auto& [name, tensor] : given) {
    const auto found = std::ranges::find(wanted, name, &ServedTensor::name);
    if (found == wanted.end()) reject("has the unknown input ", name);
    if (std::exchange(inputs[found - wanted.begin()], tensor).defined())
      reject("has the input ", name, " twice");
    if (has_types && !fits_served(tensor, *found))
      bad_request("The input ", quote(name), " is ",
                  describe_served(tensor.scalar_type(), tensor.sizes()), ", but the model takes ",
                  describe_served(found->dtype, found->shape), '.');
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) reject("lacks the input ", wanted[i].name);
  }
  check(inputs);
  return inputs;
}

void require_servable(const ServedSignature& signature) {
  for (const auto* tensors : {&signature.inputs, &signature.outputs}) {
    std::unordered_set<std::string> names;
    for (const auto& [name, dtype, shape] : *tensors) {
      if (name.empty() || !names.insert(name).second)
        fail("The name ", quote(name), " is empty, or comes twice in the signature.");
      if (datatype_name(dtype).empty())
        fail(quote(name), " is ", dtype_name(dtype),
             ", which the protocol lacks. Have the model convert it.");
      if (signature.max_batch > 1 && (shape.empty() || shape[0] >= 0))
        fail("With a max_batch above 1, the first size of ", quote(name), " must be free, as -1.");
    }
  }
  if (signature.max_batch < 1) fail("max_batch must be 1 or more.");
}

TensorsByName outputs_in(const c10::IValue& result) {
  TensorsByName all;
  add_outputs(result, "", all);
  return all;
}

TensorsByName named_as(const std::vector<ServedTensor>& signature, TensorsByName outputs) {
  if (outputs.size() != signature.size())
    throw StatusError(kModelFailed, "The model gave ", outputs.size(),
                      " outputs, but its signature has ", signature.size(), '.');
  for (size_t i = 0; i < outputs.size(); ++i) {
    auto& [name, tensor] = outputs[i];
    name = signature[i].name;
    if (!fits_served(tensor, signature[i])) {
      throw StatusError(kModelFailed, "The output ", quote(name), " is ",
                        describe_served(tensor.scalar_type(), tensor.sizes()),
                        ", but the model's signature says ",
                        describe_served(signature[i].dtype, signature[i].shape), '.');
    }
  }
  return outputs;
}

StatusError status_error_for(const std::exception& error) {
  if (const auto* status_error = dynamic_cast<const StatusError*>(&error)) return *status_error;
  std::string text = reason(error);
  // TorchScript's message starts with the model's source, which is not for clients.
  const bool is_script = text.find("Traceback of TorchScript") != std::string::npos;
  if (is_script) {
    text.erase(text.find_last_not_of('\n') + 1);
    text.erase(0, text.rfind('\n') + 1);
  }
  const bool is_clients = dynamic_cast<const c10::IndexError*>(&error) != nullptr ||
                          dynamic_cast<const c10::ValueError*>(&error) != nullptr ||
                          (is_script && text.find("index out of range") != std::string::npos);
  return StatusError(is_clients ? kBadRequest : kModelFailed,
                     "The model failed: ", text.substr(0, 2000));
}

}  // namespace torchrig::detail
