#include "torchrig/exported/structure.h"

#include "torchrig/core/values.h"

namespace torchrig::detail {
namespace {

std::string name_below(const std::string& name, const c10::IValue& key) {
  const std::string text = key.isString() ? key.toStringRef() : concat(key);
  return name.empty() ? text : name + '.' + text;
}

// The keys or fields that a node's context lists, or else null.
Json keys_in(const Json& node, const Json& named_tuples, const Pt2Archive& archive) {
  Json context = node.at("context");
  if (node.at("type") == "collections.namedtuple") {
    const auto found = named_tuples.find(context.get<std::string>());
    return found != named_tuples.end() ? found->at("field_names") : Json();
  }
  if (context.is_string()) {
    const auto text = context.get<std::string>();
    context = text.starts_with('[') ? parse_json(text, archive.path()) : Json();
  }
  // A defaultdict.
  if (context.is_object()) return context.value("dict_context", Json());
  // A dataclass has the fields with values, and then those that are None.
  return context.size() == 2 && context[0].is_array() && context[1].is_array() ? context[0]
                                                                               : context;
}

Structure structure_of(const Json& node, const Json& named_tuples, const Pt2Archive& archive) {
  const Json& type = node.at("type");
  if (type.is_null()) return {};
  Structure structure{.kind = Structure::Kind::Tuple, .leaf_count = 0};
  for (const Json& child : node.at("children_spec")) {
    structure.children.push_back(structure_of(child, named_tuples, archive));
    structure.leaf_count += structure.children.back().leaf_count;
  }
  const Json keys = keys_in(node, named_tuples, archive);
  const bool has_keys = keys.is_array() && keys.size() == structure.children.size() &&
                        std::ranges::all_of(keys, [](const Json& key) {
                          return key.is_string() || key.is_number_integer();
                        });
  for (size_t i = 0; i < structure.children.size(); ++i) {
    if (has_keys && keys[i].is_string()) {
      structure.keys.emplace_back(keys[i].get<std::string>());
    } else {
      structure.keys.emplace_back(has_keys ? keys[i].get<int64_t>() : static_cast<int64_t>(i));
    }
  }
  if (has_keys && type != "collections.namedtuple") structure.kind = Structure::Kind::Dict;
  if (type == "builtins.list" || type == "collections.deque")
    structure.kind = Structure::Kind::List;
  return structure;
}

}  // namespace

Structure Structure::parse(const std::string& text, const Json& named_tuples,
                           const Pt2Archive& archive) {
  const Json spec = parse_json(text, archive.path());
  if (spec.at(0) != 1) archive.damaged("its inputs or outputs are described in an unknown version");
  return structure_of(spec.at(1), named_tuples, archive);
}

void Structure::name_leaves(const std::string& name, std::vector<std::string>& names) const {
  if (kind == Kind::Leaf) names.push_back(name);
  for (size_t i = 0; i < children.size(); ++i)
    children[i].name_leaves(name_below(name, keys[i]), names);
}

void Structure::flatten(const c10::IValue& value, const std::string& name,
                        std::vector<c10::IValue>& leaves) const {
  if (kind == Kind::Leaf) return leaves.push_back(value);
  std::vector<c10::IValue> items;
  if (kind != Kind::Dict && (value.isTuple() || value.isList())) items = items_of(value, name);
  if (kind == Kind::Dict && value.isGenericDict() && value.toGenericDict().size() == keys.size()) {
    for (const c10::IValue& key : keys) {
      if (value.toGenericDict().contains(key)) items.push_back(lookup(value, key));
    }
  }
  if (items.size() != children.size() || value.isTensor()) {
    std::vector<std::string> names;
    std::ranges::transform(keys, std::back_inserter(names),
                           [](const c10::IValue& key) { return quote(name_below("", key)); });
    fail("The input ", quote(name), " was exported as ",
         kind == Kind::Dict ? "a dict with the keys " + comma_list(names, 20)
                            : concat("a tuple or list of ", children.size()),
         ". Give it in that form.");
  }
  for (size_t i = 0; i < items.size(); ++i)
    children[i].flatten(items[i], name_below(name, keys[i]), leaves);
}

c10::IValue Structure::build(std::span<c10::IValue>& leaves) const {
  if (kind == Kind::Leaf) return std::move(std::exchange(leaves, leaves.subspan(1)).front());
  std::vector<c10::IValue> items;
  items.reserve(children.size());
  for (const Structure& child : children) items.push_back(child.build(leaves));
  if (kind == Kind::Tuple) return c10::ivalue::Tuple::create(std::move(items));
  // As in TorchScript, so that toTensorVector() and to<c10::Dict<std::string, Tensor>>() work.
  const c10::TypePtr item_type = std::ranges::all_of(items, &c10::IValue::isTensor)
                                     ? c10::TypePtr(c10::TensorType::get())
                                     : c10::AnyType::get();
  if (kind == Kind::List) {
    const List list(item_type);
    for (c10::IValue& item : items) list.push_back(std::move(item));
    return list;
  }
  const Dict dict(std::ranges::all_of(keys, &c10::IValue::isString)
                      ? c10::TypePtr(c10::StringType::get())
                      : c10::AnyType::get(),
                  item_type);
  for (size_t i = 0; i < items.size(); ++i) dict.insert(keys[i], std::move(items[i]));
  return dict;
}

}  // namespace torchrig::detail
