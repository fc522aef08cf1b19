#include "torchrig/core/unset_guard.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchrig/core/frozen.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/unset.h"

namespace torchrig::detail {
namespace {

thread_local int spreading_scopes = 0;
// The calls of this thread that are making a new tensor with the values of an unset one.
thread_local int open_conversions = 0;

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (item.isTensor() && item.toTensor().defined()) tensors.push_back(item.toTensor());
  }
  return tensors;
}

// Whether the call writes all elements of that argument, and reads none.
bool overwrites(const c10::FunctionSchema& schema, size_t index) {
  constexpr auto kFills = std::to_array<std::string_view>(
      {"aten::copy_", "aten::fill_", "aten::zero_", "aten::uniform_", "aten::normal_",
       "aten::bernoulli_", "aten::random_", "aten::exponential_", "aten::cauchy_",
       "aten::log_normal_", "aten::geometric_", "aten::_foreach_copy_", "aten::_foreach_zero_"});
  return schema.arguments()[index].is_out() ||
         (index == 0 && std::ranges::count(kFills, schema.name()) > 0);
}

bool is_conversion(const c10::FunctionSchema& schema) {
  return schema.name() == "aten::_to_copy" || schema.name() == "aten::clone";
}

// Whether it gives tensors new values that come from those of its arguments.
bool computes_tensors(const OperatorCall& call) {
  const c10::FunctionSchema& schema = call.schema();
  if (call.op().hasTag(at::Tag::inplace_view) || is_conversion(schema) ||
      schema.name().ends_with("_like") || schema.name() == "aten::type_as" ||
      schema.name().starts_with("aten::new_"))
    return false;
  return schema.is_mutable() || std::ranges::any_of(schema.returns(), [](const auto& result) {
           return result.alias_info() == nullptr &&
                  result.type()->kind() == c10::TypeKind::TensorType;
         });
}

// The arguments of a call whose storages are unset.
struct UnsetArguments {
  explicit UnsetArguments(const OperatorCall& call) {
    for (size_t i = 0; i < call.arguments().size(); ++i) {
      for (const at::Tensor& tensor : tensors_in(call.arguments()[i])) {
        if (!is_unset(tensor)) {
          if (!is_frozen(tensor)) intercept_always(tensor, false);
          continue;
        }
        all.push_back(tensor);
        if (overwrites(call.schema(), i)) {
          overwritten.push_back(tensor);
        } else if (lacks_values(tensor)) {
          lacking.push_back(tensor);
        }
      }
    }
  }

  std::vector<at::Tensor> all;
  std::vector<at::Tensor> overwritten;
  std::vector<at::Tensor> lacking;
};

// Runs the call on zeros, for the shapes of its results, and leaves all that it made unset.
void spread_through(OperatorCall& call, const UnsetArguments& unset) {
  std::vector<at::Tensor> made = tensors_written_by(call);
  const at::Tensor& source = unset.lacking[0];
  if (made.size() == 1 && made[0].is_same(source) && call.schema().returns().size() == 1) {
    mark_unset(source);
    return call.finish(source);
  }
  {
    const UnsetAccess access(unset.all);
    for (const at::Tensor& tensor : unset.lacking) {
      mark_unset(tensor);
      tensor.variable_data().zero_();
    }
    call.proceed();
  }
  for (const c10::IValue& result : call.results())
    std::ranges::move(tensors_in(result), std::back_inserter(made));
  for (const at::Tensor& tensor : made) {
    if (!mark_unset(tensor, source) && tensor.numel() > 0) require_values(source);
  }
}

struct PassingInterceptor : Interceptor {
  void intercept(OperatorCall& call) override { call.proceed(); }
};

// A call that takes only shapes or views succeeds. One that reaches for the memory throws.
void try_without_memory(OperatorCall& call, const at::Tensor& lacking) {
  const int converts = is_conversion(call.schema()) ? 1 : 0;
  open_conversions += converts;
  const AtExit end([&] { open_conversions -= converts; });
  try {
    PassingInterceptor shows_inner_calls;
    call.proceed_watched_by(shows_inner_calls);
  } catch (const c10::Error&) {
    require_values(lacking);
    throw;
  }
}

struct UnsetGuard : Interceptor {
  void intercept(OperatorCall& call) override {
    const UnsetArguments unset(call);
    if (unset.lacking.empty()) {
      UnsetAccess access(unset.all);
      call.proceed();
      return access.mark_written(unset.overwritten);
    }
    if (call.schema().name() == "aten::copy_") {
      const at::Tensor target = call.arguments()[0].toTensor();
      const bool loses_nothing = open_conversions > 0 || (is_unset(target) && spreading_scopes > 0);
      if (target.is_meta() || (loses_nothing && mark_unset(target, unset.lacking[0])))
        return call.finish(target);
    }
    if (spreading_scopes > 0 && computes_tensors(call)) return spread_through(call, unset);
    try_without_memory(call, unset.lacking[0]);
  }
};

}  // namespace

Interceptor& unset_guard() {
  static auto& guard =
      *new UnsetGuard;  // Never freed: operators may run during static destruction.
  return guard;
}

SpreadUnset::SpreadUnset() {
  ++spreading_scopes;
}

SpreadUnset::~SpreadUnset() {
  --spreading_scopes;
}

}  // namespace torchrig::detail
