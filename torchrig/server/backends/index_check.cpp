#include "torchrig/server/backends/index_check.h"

#include <ATen/ATen.h>

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

// An operator's arguments by name. One that it lacks is None.
class NamedArguments {
 public:
  explicit NamedArguments(const OperatorCall& call) : call_(call) {}

  c10::IValue operator[](const char* name) const {
    const auto place = call_.schema().argumentIndexWithName(name);
    return place ? call_.arguments()[*place] : c10::IValue();
  }
  at::Tensor first() const { return call_.arguments()[0].toTensor(); }

 private:
  const OperatorCall& call_;
};

void require_range(const at::Tensor& indices, int64_t low, int64_t size) {
  if (indices.numel() == 0 || !at::isIntegralType(indices.scalar_type(), false)) return;
  const auto [least, most] = at::aminmax(indices);
  const at::Tensor ends = at::stack({least, most}).cpu();
  for (const int64_t index : {ends[0].item<int64_t>(), ends[1].item<int64_t>()})
    TORCH_CHECK_INDEX(index >= low && index < size, "the index ", index,
                      " is out of range for a size of ", size, '.');
}

void check_rows(const NamedArguments& given) {
  require_range(given["indices"].toTensor(), 0, given.first().size(0));
}

template <bool kWraps>
void check_along_dim(const NamedArguments& given) {
  const at::Tensor self = given.first();
  const c10::IValue dim = given["dim"];
  const int64_t size = dim.isInt() && self.dim() > 0 ? self.size(dim.toInt()) : self.numel();
  const c10::IValue index = given["index"].isTensor() ? given["index"] : given["indices"];
  require_range(index.toTensor(), kWraps ? -size : 0, size);
}

void check_subscripts(const NamedArguments& given) {
  int64_t dim = 0;
  const c10::IValue subscripts = given["indices"];
  for (const c10::IValue& each : subscripts.toListRef()) {
    const at::Tensor index = each.isTensor() ? each.toTensor() : at::Tensor();
    const bool is_mask =
        index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
    if (index.defined() && !is_mask)
      require_range(index, -given.first().size(dim), given.first().size(dim));
    dim += is_mask ? index.dim() : 1;
  }
}

void check_classes(const NamedArguments& given) {
  const at::Tensor target = given["target"].toTensor();
  require_range(target.masked_fill(target == given["ignore_index"].toScalar(), 0), 0,
                given.first().size(given.first().dim() > 1 ? 1 : 0));
}

void check_one_hot(const NamedArguments& given) {
  const int64_t classes = given["num_classes"].toInt();
  require_range(given.first(), 0, classes < 0 ? INT64_MAX : classes);
}

void check_assertion(const NamedArguments& given) {
  const c10::IValue message = given["assert_msg"];
  TORCH_CHECK_VALUE(given.first().is_nonzero(),
                    message.isString() ? message.toStringRef() : "an assertion does not hold.");
}

using IndexRule = void (*)(const NamedArguments&);

IndexRule index_rule_for(std::string_view name) {
  static const auto rules = [] {
    std::unordered_map<std::string_view, IndexRule> all;
    const auto add = [&](IndexRule rule, std::initializer_list<const char*> names) {
      for (const char* each : names) all[each] = rule;
    };
    add(check_rows, {"embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only",
                     "embedding_renorm"});
    add(check_along_dim<false>, {"index_select", "gather", "scatter", "scatter_add",
                                 "scatter_reduce", "index_add", "index_copy", "index_reduce"});
    add(check_along_dim<true>, {"index_fill", "take", "take_along_dim", "put"});
    add(check_subscripts,
        {"index", "_unsafe_index", "index_put", "_unsafe_index_put", "_index_put_impl"});
    add(check_classes,
        {"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d", "nll_loss_forward"});
    add(check_one_hot, {"one_hot"});
    add(check_assertion, {"_assert_async"});
    return all;
  }();
  if (!name.starts_with("aten::")) return nullptr;
  name.remove_prefix(6);
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto found = rules.find(name);
  return found != rules.end() ? found->second : nullptr;
}

}  // namespace

IndexCheck::IndexCheck(at::Device device) {
  if (!device.is_cpu()) scope_.emplace(static_cast<Interceptor&>(*this));
}

void IndexCheck::intercept(OperatorCall& call) {
  if (const IndexRule rule = index_rule_for(call.schema().name())) rule(NamedArguments(call));
  call.proceed();
}

}  // namespace torchrig::detail
