#include <ranges>
#include <set>
#include <unordered_set>

#include "torchrig/io/pickled_tensors.h"

namespace torchrig::detail {
namespace {

using ValueKind = PickleValue::Kind;

bool is_script_object(const PickleValue& value) {
  return value.kind == ValueKind::Call && value.callee->text.starts_with("__torch__") &&
         value.state != nullptr && value.state->kind == ValueKind::Dict;
}

bool is_python_module(const PickleValue& value) {
  return value.kind == ValueKind::Call && value.state != nullptr &&
         value.state->items.size() < 2000 && value.state->find("_parameters") != nullptr &&
         value.state->find("_modules") != nullptr;
}

// Which attributes of TorchScript's classes are parameters. Only the archive's code says so:
//   class Linear(Module):
//     __parameters__ = ["weight", "bias", ]
class ScriptParameters {
 public:
  explicit ScriptParameters(const ZipArchive* zip) : zip_(zip) {}

  bool has(const PickleValue& object, std::string_view attribute) {
    const std::string_view type = object.callee->text;
    const std::string module(type.substr(0, type.find('\n')));
    if (zip_ != nullptr && modules_.insert(module).second) read_code(*zip_, module);
    const auto found = parameters_.find(std::string(type));
    return found == parameters_.end() || found->second.contains(std::string(attribute));
  }

 private:
  void read_code(const ZipArchive& zip, const std::string& module) {
    std::string record = "code/" + module;
    std::ranges::replace(record, '.', '/');
    if (!zip.has(record + ".py")) return;
    std::istringstream code(zip.read(record + ".py"));
    std::string type;
    for (std::string line; std::getline(code, line);) {
      if (line.starts_with("class ")) type = module + '\n' + line.substr(6, line.find('(') - 6);
      if (!line.starts_with("  __parameters__ = [")) continue;
      auto& names = parameters_[type];
      bool is_quoted = false;
      for (const auto piece : std::views::split(line, '"')) {
        if (std::exchange(is_quoted, !is_quoted)) names.emplace(piece.begin(), piece.end());
      }
    }
  }

  const ZipArchive* zip_;
  std::unordered_set<std::string> modules_;
  std::unordered_map<std::string, std::unordered_set<std::string>> parameters_;
};

// Finds the tensors in an archive's pickled value, and names each by its path.
class TensorLister {
 public:
  TensorLister(TorchArchive& archive, Contents& contents)
      : archive_(archive),
        contents_(contents),
        tensors_(archive),
        limits_(archive.path(), archive.pickle_size()),
        parameters_(archive.zip()) {}

  void list_data() {
    visit(archive_.root(), {});
    add_unrepeated();
    withdraw_ambiguous();
    add_notes();
  }

  void list_constants() {
    const PickleItems& constants = archive_.root().items;
    for (size_t i = 0; i < constants.size(); ++i)
      visit(*constants[i], {.name = concat("CONSTANTS.c", i), .depth = 2, .incidental = true});
    add_notes();
  }

 private:
  struct Place {
    std::string name = {};
    size_t depth = 0;
    bool incidental = false;
    // Objects refer to each other freely, so what is in one is visited only once.
    bool in_object = false;
    // A script module's lists, such as an RNN's, mostly repeat its parameters.
    bool in_script_list = false;

    Place child(std::string_view key) const {
      Place place = *this;
      place.name = place.depth++ == 0 ? std::string(key) : name + '.' + std::string(key);
      return place;
    }
  };

  // The tensors that were found in a value.
  struct Listed {
    size_t name_length;
    size_t begin;
    size_t end;
  };

  size_t found() const { return contents_.tensors.size() + contents_.unreadable.size(); }

  void visit(const PickleValue& tagged, const Place& place) {
    const PickleValue& value = without_type_tag(tagged);
    limits_.spend(place.name.size());
    if (value.kind < ValueKind::Sequence || value.kind == ValueKind::Global) return;
    if (const auto tensor = tensors_.find(value, place.depth == 0 ? "tensor" : place.name))
      return add(*tensor, place);
    if (value.kind == ValueKind::Call && (python_bytes(value) || plain_value(value))) return;
    if (place.in_object && !seen_.insert(&value).second) return repeat(value, place);
    if (is_python_module(value)) {
      return pass_over(value, place,
                       "a whole pickled model, which only its Python classes can open. In Python, "
                       "save the weights instead: torch.save(model.state_dict(), path)");
    }
    if (place.in_object && limits_.depth() + 1 >= kMaxNesting)
      return pass_over(value, place, "nested too deeply. Save its tensors in a dict");
    if (!limits_.enter(value)) return;
    const size_t before = contents_.tensors.size();
    visit_members(value, place);
    limits_.leave();
    if (contents_.tensors.size() > before && seen_.contains(&value))
      listed_.emplace(&value, Listed{place.name.size(), before, contents_.tensors.size()});
  }

  // Near the top, where it may be chosen as an entry, an object's second name has its tensors too.
  void repeat(const PickleValue& value, const Place& place) {
    const auto earlier = listed_.find(&value);
    if (earlier == listed_.end() || place.depth > 2) return;
    for (size_t i = earlier->second.begin; i < earlier->second.end; ++i) {
      StoredTensor stored = contents_.tensors[i];
      stored.name.replace(0, earlier->second.name_length, place.name);
      limits_.spend(256 + stored.name.size());
      if (names_.emplace(stored.name, contents_.tensors.size()).second)
        contents_.tensors.push_back(std::move(stored));
    }
  }

  void visit_members(const PickleValue& value, const Place& place) {
    if (is_script_object(value)) return visit_script_object(value, place);
    const size_t before = found();
    Place inside = place;
    inside.incidental = inside.in_object = true;
    const auto entries = dict_entries(value);
    const auto sequence = entries ? std::nullopt : sequence_of(value);
    if (entries) visit_entries(*entries, place);
    if (sequence) visit_items(*sequence->items, value.kind == ValueKind::Call ? inside : place);
    if (value.kind != ValueKind::Call) return;
    // Some dicts are their own attributes too.
    if (entries || sequence) return visit_state(value, inside, /*keep_names=*/true);
    if (!place.in_object && !seen_.insert(&value).second) return repeat(value, place);
    if (!value.is_reconstructed()) visit_items(value.arguments->items, inside);
    visit_state(value, inside, found() > before);
    if (found() == before && !place.in_object) skipped_.add(place.name, value.class_name());
  }

  void visit_state(const PickleValue& object, const Place& place, bool keep_names) {
    if (object.state == nullptr) return;
    const bool before = std::exchange(may_repeat_, may_repeat_ || keep_names);
    if (const auto attributes = attributes_of(object)) {
      visit_entries(*attributes, place);
    } else {
      visit(*object.state, keep_names ? place.child("state") : place);
    }
    may_repeat_ = before;
  }

  void visit_script_object(const PickleValue& object, const Place& place) {
    const PickleItems& entries = object.state->items;
    for (size_t i = 0; i + 1 < entries.size(); i += 2) {
      const PickleValue& value = without_type_tag(*entries[i + 1]);
      Place child = place.child(entries[i]->text);
      child.in_script_list |= value.kind == ValueKind::Sequence || value.kind == ValueKind::Dict;
      child.incidental |= !is_script_object(value) && !parameters_.has(object, entries[i]->text);
      visit(value, child);
    }
  }

  void visit_entries(const PickleItems& entries, const Place& place) {
    for (size_t i = 0; i + 1 < entries.size(); i += 2) {
      const PickleValue& key = *entries[i];
      const auto number = key.kind == ValueKind::Call ? plain_value(key) : std::nullopt;
      visit_child(*entries[i + 1], place,
                  key.kind == ValueKind::String ? std::string(key.text)
                  : key.kind == ValueKind::Int  ? std::to_string(key.integer)
                  : number && number->isInt()   ? std::to_string(number->toInt())
                                                : '#' + std::to_string(i / 2));
    }
  }

  void visit_items(const PickleItems& items, const Place& place) {
    for (size_t i = 0; i < items.size(); ++i) visit_child(*items[i], place, std::to_string(i));
  }

  void visit_child(const PickleValue& child, const Place& parent, const std::string& key) {
    const size_t before = contents_.tensors.size();
    visit(child, parent.child(key));
    if (parent.depth == 0 && contents_.tensors.size() > before &&
        contents_.tensors[before].name != key)
      contents_.sections.push_back(key);
  }

  void add(const PickledTensor& tensor, const Place& place) {
    limits_.spend(256);
    if (!tensor.stored) return contents_.unreadable.push_back({place.name, tensor.obstacle});
    limits_.spend(16 * tensor.stored->sizes.size());
    StoredTensor stored = *tensor.stored;
    stored.incidental |= place.incidental;
    quantized_ += tensor.was_quantized ? 1 : 0;
    const auto [earlier, is_new] = names_.emplace(stored.name, contents_.tensors.size());
    if (place.in_script_list) {
      in_script_lists_.push_back(std::move(stored));
    } else if (is_new) {
      contents_.tensors.push_back(std::move(stored));
    } else if (!may_repeat_ || earlier->second >= contents_.tensors.size() ||
               !contents_.tensors[earlier->second].has_elements_of(stored)) {
      ambiguous_.insert(stored.name);
    }
    if (tensor.attributes != nullptr)
      visit(*tensor.attributes, {stored_name(place), std::max<size_t>(place.depth, 1), true, true});
  }

  static std::string stored_name(const Place& place) {
    return place.depth == 0 ? "tensor" : place.name;
  }

  void add_unrepeated() {
    if (in_script_lists_.empty()) return;
    std::vector<StoredTensor>& all = contents_.tensors;
    const size_t direct = all.size();
    all.insert(all.end(), in_script_lists_.begin(), in_script_lists_.end());
    const std::vector<size_t> first = first_of_same(all);
    all.resize(direct);
    for (size_t i = 0; i < in_script_lists_.size(); ++i) {
      if (first[direct + i] >= direct) all.push_back(in_script_lists_[i]);
    }
  }

  void withdraw_ambiguous() {
    std::erase_if(contents_.tensors,
                  [&](const auto& tensor) { return ambiguous_.contains(tensor.name); });
    for (const std::string& name : ambiguous_) {
      contents_.unreadable.push_back(
          {name, "the path of two tensors, so it is ambiguous. Rename one in Python"});
    }
  }

  // For what cannot be named: it is unreadable if there is a tensor anywhere in it.
  void pass_over(const PickleValue& value, const Place& place, const char* obstacle) {
    std::vector<const PickleValue*> open{&value};
    std::unordered_set<const PickleValue*> searched;
    while (!open.empty()) {
      const PickleValue* next = open.back();
      open.pop_back();
      if (next == nullptr || next->kind < ValueKind::Sequence || without_tensors_.contains(next) ||
          !searched.insert(next).second)
        continue;
      limits_.spend(next->items.size());
      if (tensors_.find(*next, place.name))
        return contents_.unreadable.push_back({place.name, obstacle});
      open.insert(open.end(), next->items.begin(), next->items.end());
      open.insert(open.end(), {next->arguments, next->state, next->appended});
    }
    without_tensors_.merge(searched);
    if (!place.in_object) skipped_.add(place.name, value.class_name());
  }

  void add_notes() {
    std::ranges::copy(skipped_.lines(), std::back_inserter(contents_.notes));
    if (quantized_ > 0)
      contents_.notes.push_back(concat("quantized tensors are read as float32: ", quantized_));
  }

  TorchArchive& archive_;
  Contents& contents_;
  PickledTensors tensors_;
  WalkLimits limits_;
  ScriptParameters parameters_;
  SkippedObjects skipped_;
  std::unordered_map<std::string, size_t> names_;
  std::set<std::string> ambiguous_;
  std::unordered_set<const PickleValue*> seen_;
  std::unordered_map<const PickleValue*, Listed> listed_;
  std::unordered_set<const PickleValue*> without_tensors_;
  std::vector<StoredTensor> in_script_lists_;
  int64_t quantized_ = 0;
  bool may_repeat_ = false;
};

}  // namespace

Contents list_tensors(TorchArchive& archive) {
  Contents contents{.format = archive.format()};
  TensorLister(archive, contents).list_data();
  if (const ZipArchive* zip = archive.zip(); zip != nullptr && zip->has("constants.pkl")) {
    TorchArchive constants(*zip, "constants");
    TensorLister(constants, contents).list_constants();
  } else if (contents.tensors.empty()) {
    const auto entries = dict_entries(archive.root());
    contents.has_only_other_values = !entries || !entries->empty();
  }
  return contents;
}

}  // namespace torchrig::detail
