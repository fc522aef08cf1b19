#include "torchrig/server/backends/script_arguments.h"

#include <ATen/ATen.h>

namespace torchrig::detail {
namespace {

using c10::TypeKind;

c10::TypePtr without_optional(const c10::TypePtr& type) {
  return type->kind() == TypeKind::OptionalType ? type->containedType(0) : type;
}

bool is_number_type(const c10::TypePtr& type) {
  return type->isSubtypeOf(*c10::NumberType::get()) || type->kind() == TypeKind::BoolType;
}

// A list of numbers comes as one tensor.
bool is_one_input(const c10::TypePtr& type) {
  return is_number_type(type) || c10::TensorType::get()->isSubtypeOf(*type) ||
         (type->kind() == TypeKind::ListType && is_number_type(type->containedType(0)));
}

bool can_be_given(const c10::TypePtr& whole) {
  const c10::TypePtr type = without_optional(whole);
  if (is_one_input(type)) return true;
  if (type->kind() == TypeKind::DictType)
    return type->containedType(0)->kind() == TypeKind::StringType &&
           is_one_input(type->containedType(1));
  return (type->kind() == TypeKind::ListType || type->kind() == TypeKind::TupleType) &&
         std::ranges::all_of(type->containedTypes(), can_be_given);
}

// Takes the inputs out of a request as the arguments ask for them.
class ArgumentReader {
 public:
  ArgumentReader(const TensorsByName& inputs, at::Device device)
      : left_(inputs.begin(), inputs.end()), device_(device) {}

  // Empty if the request has nothing under that name.
  std::optional<c10::IValue> read(const std::string& name, const c10::TypePtr& whole) {
    const c10::TypePtr type = without_optional(whole);
    if (is_one_input(type)) {
      const auto entry = left_.extract(name);
      return entry ? std::optional(value_of(entry.mapped(), name, type)) : std::nullopt;
    }
    if (type->kind() == TypeKind::DictType) return read_dict(name + '.', type);
    const bool is_list = type->kind() == TypeKind::ListType;
    std::vector<c10::IValue> items;
    for (size_t i = 0; is_list || i < type->containedTypeSize(); ++i) {
      auto item = read(concat(name, '.', i), type->containedType(is_list ? 0 : i));
      if (!item && i == 0) return std::nullopt;
      if (!item && is_list) break;
      if (!item) bad_request("The request lacks the input ", quote(concat(name, '.', i)), '.');
      items.push_back(std::move(*item));
    }
    if (!is_list)
      return c10::ivalue::Tuple::createNamed(std::move(items), type->expect<c10::TupleType>());
    c10::impl::GenericList list(type->containedType(0));
    for (c10::IValue& item : items) list.push_back(std::move(item));
    return list;
  }

  std::optional<c10::IValue> read_dict(const std::string& prefix, const c10::TypePtr& type) {
    const c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
    std::erase_if(left_, [&](const auto& entry) {
      const auto& [name, tensor] = entry;
      if (name.starts_with(prefix))
        dict.insert(name.substr(prefix.size()), value_of(tensor, name, type->containedType(1)));
      return name.starts_with(prefix);
    });
    return dict.empty() ? std::nullopt : std::optional<c10::IValue>(dict);
  }

  void require_all_read() const {
    if (!left_.empty())
      bad_request("The request has the unknown input ", quote(left_.begin()->first),
                  ". The items of a dict or a list are named NAME.KEY or NAME.0.");
  }

 private:
  c10::IValue value_of(const at::Tensor& tensor, const std::string& name,
                       const c10::TypePtr& type) const {
    const TypeKind kind = type->kind();
    if (kind == TypeKind::ListType) {
      constexpr int64_t kMostItems = 1 << 16;
      if (tensor.dim() != 1 || tensor.numel() > kMostItems)
        bad_request("The input ", quote(name), " must have one dimension, of ", kMostItems,
                    " at most.");
      const c10::impl::GenericList list(type->containedType(0));
      for (const at::Tensor& item : tensor.unbind())
        list.push_back(value_of(item, name, type->containedType(0)));
      return list;
    }
    if (!is_number_type(type)) return tensor.to(device_);
    if (tensor.numel() != 1 || (kind == TypeKind::IntType && tensor.is_floating_point()))
      bad_request("The input ", quote(name), " must be one ", type->repr_str(), '.');
    if (kind == TypeKind::FloatType) return tensor.item<double>();
    if (kind == TypeKind::IntType) return tensor.item<int64_t>();
    return kind == TypeKind::BoolType ? c10::IValue(tensor.item<bool>()) : tensor.item();
  }

  std::map<std::string, at::Tensor> left_;
  at::Device device_;
};

}  // namespace

MethodFacts facts_of_script(const c10::FunctionSchema& schema) {
  MethodFacts facts{.name = schema.name(),
                    .why_rows_may_mix = "TorchScript has no graph to prove that rows stay apart"};
  for (const c10::Argument& argument : c10::ArrayRef(schema.arguments()).slice(1)) {
    const c10::TypePtr type = without_optional(argument.type());
    const bool is_optional = argument.default_value() || type != argument.type();
    if (can_be_given(type)) {
      const bool is_dict = type->kind() == TypeKind::DictType;
      facts.inputs.push_back({{argument.name(), at::kFloat, {-1}},
                              is_optional,
                              is_dict,
                              !is_dict && !is_one_input(type)});
    } else if (!is_optional) {
      facts.problem =
          concat("its input ", quote(argument.name()), " is a ", argument.type()->repr_str(),
                 ". Only tensors, numbers, and dicts, lists and tuples of them can be served.");
    }
  }
  const c10::TypePtr result = schema.returns().at(0).type();
  for (size_t i = 0; result->kind() == TypeKind::TupleType && i < result->containedTypeSize(); ++i)
    facts.outputs.push_back({concat("output.", i), at::kFloat, {-1}});
  if (result->kind() == TypeKind::TensorType) facts.outputs.push_back({"output", at::kFloat, {-1}});
  return facts;
}

std::vector<c10::IValue> script_arguments(const c10::FunctionSchema& schema,
                                          const TensorsByName& inputs, at::Device device) {
  const auto arguments = c10::ArrayRef(schema.arguments()).slice(1);
  ArgumentReader reader(inputs, device);
  std::vector<std::optional<c10::IValue>> given;
  std::vector<size_t> dicts;
  for (const c10::Argument& argument : arguments) {
    const bool is_served = can_be_given(argument.type());
    if (is_served && without_optional(argument.type())->kind() == TypeKind::DictType)
      dicts.push_back(given.size());
    given.push_back(is_served ? reader.read(argument.name(), argument.type()) : std::nullopt);
  }
  if (dicts.size() == 1 && !given[dicts[0]])
    given[dicts[0]] = reader.read_dict("", without_optional(arguments[dicts[0]].type()));
  reader.require_all_read();
  std::vector<c10::IValue> stack;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<c10::IValue>& usual = arguments[i].default_value();
    if (!given[i] && !usual && arguments[i].type()->kind() != TypeKind::OptionalType)
      bad_request("The request lacks the input ", quote(arguments[i].name()), ", a ",
                  arguments[i].type()->repr_str(), '.');
    stack.push_back(given[i].value_or(usual.value_or(c10::IValue())));
  }
  return stack;
}

}  // namespace torchrig::detail
