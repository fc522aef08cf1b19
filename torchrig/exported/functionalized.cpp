#include "torchrig/exported/functionalized.h"

#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

// The node has the tensors in _all_bases, and their copies as its last outputs. For the argument
// NAME it has _NAME_base_index and what makes the view; for a list, _NAME_length and each _NAME_I.
class Unwrapper {
 public:
  explicit Unwrapper(const Json& node)
      : node_(node), target_(node.at("inputs").at(0).at("arg").at("as_operator")) {
    for (const Json& input : node.at("inputs"))
      given_[input.at("name").get<std::string>()] = input.at("arg");
    given_.erase("");
  }

  std::vector<Json> nodes() && {
    Json outputs = node_.at("outputs");
    const Json bases = take("_all_bases").at("as_tensors");
    const size_t own = outputs.size() - std::min(bases.size(), outputs.size());
    for (const Json& base : bases) {
      Json copy = outputs.at(own);
      outputs.erase(own);
      if (!copy.contains("as_tensor")) copy = new_tensor();
      add("torch.ops.aten.clone.default", {{"self", {{"as_tensor", base}}}}, Json::array({copy}));
      copies_.push_back(copy);
    }
    for (const std::string& name : arguments_with("_length")) {
      const Json length = take('_' + name + "_length");
      Json items = Json::array();
      for (int64_t i = 0; i < length.value("as_int", 0); ++i)
        items.push_back(view(concat(name, '_', i)));
      given_[name] = length.contains("as_int") ? Json{{"as_optional_tensors", items}} : length;
    }
    for (const std::string& name : arguments_with("_base_index")) given_[name] = view(name);
    add(target_, given_, outputs);
    return std::move(nodes_);
  }

 private:
  std::vector<std::string> arguments_with(const std::string& ending) const {
    std::vector<std::string> names;
    for (const auto& entry : given_.items()) {
      const std::string& key = entry.key();
      if (key.starts_with('_') && key.ends_with(ending) && key.size() > ending.size())
        names.push_back(key.substr(1, key.size() - ending.size() - 1));
    }
    return names;
  }

  Json take(const std::string& key) {
    Json value = given_.at(key);
    given_.erase(key);
    return value;
  }

  Json view(const std::string& name) {
    const std::string prefix = '_' + name + '_';
    Json index = take(prefix + "base_index");
    if (!index.contains("as_int")) return index;
    Json arguments = {{"self", copies_.at(index.at("as_int").get<size_t>())}};
    given_.erase(prefix + "alias");
    const bool is_slice = given_.contains(prefix + "slice_dim");
    if (!is_slice && !given_.contains(prefix + "size")) return arguments["self"];
    for (const char* key : is_slice ? std::array{"dim", "start", "end"}
                                    : std::array{"size", "stride", "storage_offset"})
      arguments[key] = take(prefix + (is_slice ? "slice_" : "") + key);
    Json result = new_tensor();
    add(is_slice ? "torch.ops.aten.slice.Tensor" : "torch.ops.aten.as_strided.default", arguments,
        Json::array({result}));
    return result;
  }

  // No name of the exporter's has a space.
  Json new_tensor() const {
    return {{"as_tensor", {{"name", concat("unwrapped ", nodes_.size())}}}};
  }

  void add(const Json& target, const Json& arguments, const Json& outputs) {
    Json inputs = Json::array();
    for (const auto& [name, argument] : arguments.items())
      inputs.push_back({{"name", name}, {"arg", argument}});
    nodes_.push_back({{"target", target},
                      {"inputs", inputs},
                      {"outputs", outputs},
                      {"metadata", node_.at("metadata")}});
  }

  const Json& node_;
  Json target_;
  Json given_ = Json::object();
  Json copies_ = Json::array();
  std::vector<Json> nodes_;
};

}  // namespace

std::vector<Json> unwrap_functionalized(const Json& node) {
  return Unwrapper(node).nodes();
}

}  // namespace torchrig::detail
