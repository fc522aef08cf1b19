#include "torchrig/c_api/method.h"

#include <ATen/ScalarOps.h>

namespace torchrig::c_api {
namespace {

// An input that the program got a copy of. A write to the copy must reach the caller.
struct CopiedInput {
  const at::Tensor* original;
  at::Tensor copy;
  int64_t version;
};

c10::IValue number_of(const at::Tensor& tensor, const ExportedValue& input) {
  if (tensor.dim() != 0)
    fail("The input ", quote(input.name),
         " is a number. Give a tensor with ndim 0, not one of the sizes ", tensor.sizes(), '.');
  return tensor.item();
}

// Whether something else has its memory: an input, a weight, a buffer, a record or another output.
bool is_shared(const at::Tensor& output) {
  if (output.use_count() > 1) return true;
  if (!output.has_storage()) return false;
  const bool has_own_base = output.is_view() && output._base().use_count() == 1;
  return output.storage().use_count() > (has_own_base ? 2U : 1U);
}

at::Tensor tensor_of(const c10::IValue& output) {
  if (output.isScalar()) return at::scalar_to_tensor(output.toScalar());
  if (!output.isTensor() || !output.toTensor().defined()) return {};
  const at::Tensor& tensor = output.toTensor();
  if (!is_shared(tensor)) return tensor;
  return tensor.has_storage() ? tensor.clone(at::MemoryFormat::Contiguous) : tensor.clone();
}

}  // namespace

Method::Method(const Exported& net, std::string name)
    : name_(std::move(name)),
      method_(net->method(name_)),
      all_inputs_(method_.inputs()),
      text_(method_.signature()) {
  for (const ExportedValue& input : all_inputs_) {
    if (!input.fixed) inputs_.push_back(add_value(input));
  }
  for (const ExportedValue& output : method_.outputs()) outputs_.push_back(add_value(output));
  signature_ = {inputs_.size(), inputs_.data(), outputs_.size(), outputs_.data(), text_.c_str()};
}

const torchrig_value_info* Method::add_value(const ExportedValue& value) {
  Value& own = values_.emplace_back();
  own.name = value.name;
  if (value.is_tensor) {
    for (const ExportedSize& size : value.shape)
      own.sizes.push_back(size.is_dynamic() ? -1 : size.min);
  }
  own.info = {own.name.c_str(), dtype_code(value.dtype), static_cast<int32_t>(own.sizes.size()),
              own.sizes.data()};
  return &own.info;
}

void Method::check_counts(const Call& call) const {
  if (call.inputs.size() == inputs_.size() && call.outputs.size() == outputs_.size()) return;
  fail("`input_count` and `output_count` are ", call.inputs.size(), " and ", call.outputs.size(),
       ", but for ", quote(name_), " they must be ", inputs_.size(), " and ", outputs_.size(),
       ":\n", text_);
}

void Method::call(const Call& call) const {
  check_counts(call);
  const at::AutoGradMode mode(call.is_recorded);
  detail::FlatInputs flat;
  flat.values.reserve(all_inputs_.size());
  std::vector<CopiedInput> copies;
  int64_t next = 0;
  for (const ExportedValue& input : all_inputs_) {
    if (input.fixed) {
      flat.values.push_back(*input.fixed);
      continue;
    }
    const torchrig_tensor& given = checked(call.inputs[next], {"inputs", next});
    ++next;
    if (!input.is_tensor) {
      flat.values.push_back(number_of(given.value, input));
    } else if (given.value.device() != call.device || (call.is_recorded && !given.is_read_only())) {
      const at::Tensor copy = given.to_keep(call.device);
      copies.push_back({&given.value, copy, copy._version()});
      flat.values.emplace_back(copy);
    } else {
      flat.values.emplace_back(given.value);
    }
  }

  const auto run = [&] { return method_(std::move(flat)); };
  const c10::IValue returned = call.ddp != nullptr ? call.ddp->run(run) : run();

  for (const auto& [original, copy, version] : copies) {
    if (copy._version() != version) original->detach().copy_(copy.detach());
  }
  c10::SmallVector<at::Tensor, 4> outputs;
  for (const c10::IValue& output : returned.toTupleRef().elements())
    outputs.push_back(tensor_of(output));
  give_tensors({outputs.data(), outputs.size()}, call.outputs);
}

}  // namespace torchrig::c_api
