#include <bit>
#include <unordered_set>

#include "torchrig/core/warnings.h"
#include "torchrig/io/torch_archive.h"

namespace torchrig::detail {
namespace {

using ValueKind = PickleValue::Kind;

// Keeps a walk of a pickle within bounds, however its values refer to each other.
class WalkLimits {
 public:
  // A pickle can refer to a value twice, so a small one can unfold without bound.
  explicit WalkLimits(const TorchArchive& archive)
      : source_(archive.path()),
        budget_(
            std::min((8 << 20) + (400 * archive.pickle_size()), 64 * PickleReader::kMaxValues)) {}

  // False for a container that holds itself. Otherwise leave() must follow.
  bool enter(const PickleValue& value) {
    if (std::ranges::find(path_, &value) != path_.end()) return false;
    if (path_.size() >= kMaxNesting) {
      fail_on(source_, "its contents nest past the limit of ", kMaxNesting, '.');
    }
    path_.push_back(&value);
    return true;
  }
  void leave() { path_.pop_back(); }

  // Charges for a visit, and for the text that it makes.
  void spend(size_t text_bytes) {
    spent_ += 64 + text_bytes;
    if (spent_ > budget_) {
      fail_on(source_, "its contents unfold past the limit of ",
              format_count(static_cast<int64_t>(budget_ / 64)),
              " values for a pickle of its size.");
    }
  }

 private:
  std::filesystem::path source_;
  std::vector<const PickleValue*> path_;
  size_t budget_;
  size_t spent_ = 0;
};

bool is_script_object(const PickleValue& value) {
  return value.kind == ValueKind::Call && value.callee->text.starts_with("__torch__") &&
         value.state != nullptr && value.state->kind == ValueKind::Dict;
}

bool is_python_module(const PickleValue& value) {
  return value.kind == ValueKind::Call && value.state != nullptr &&
         value.state->items.size() < 2000 && value.state->find("_parameters") != nullptr &&
         value.state->find("_modules") != nullptr;
}

// The keys and values of a dict, of a subclass of dict, or of a TorchScript module.
std::optional<std::vector<PickleValue*>> entries_of(const PickleValue& value) {
  if (is_script_object(value)) return value.state->items;
  if (value.kind == ValueKind::Dict) return value.items;
  if (value.kind != ValueKind::Call) return std::nullopt;
  if (!value.items.empty()) return value.items;
  if (!value.callee->is_global("collections", "OrderedDict")) return std::nullopt;
  std::vector<PickleValue*> entries;
  if (value.arguments->items.size() == 1) {  // Python 2 passes a list of pairs.
    for (const PickleValue* pair : value.arguments->items[0]->items) {
      if (pair->items.size() != 2) break;
      entries.insert(entries.end(), pair->items.begin(), pair->items.end());
    }
  }
  return entries;
}

// TorchScript wraps typed containers in a call.
const PickleValue& without_type_tag(const PickleValue& value) {
  const bool tagged = value.kind == ValueKind::Call && !value.arguments->items.empty() &&
                      value.callee->text.starts_with("torch.jit._pickle\n");
  return tagged ? *value.arguments->items[0] : value;  // NOLINT(*-return-const-ref-from-parameter)
}

std::string skip_note(const std::string& name, const PickleValue& value) {
  return concat("skipped ", quote(name), ", an object of ", escape(value.class_name()));
}

// Finds the tensors in an archive's pickled value, and names each by its path. It reads none of
// them.
class TensorLister {
 public:
  explicit TensorLister(TorchArchive& archive) : archive_(archive), limits_(archive) {}

  Contents list() && {
    contents_.format = archive_.format();
    visit(archive_.root(), "", 0);
    if (contents_.tensors.empty() && saw_module_) {
      fail_on(archive_.path(),
              "it holds a whole pickled model, which only its Python classes can open. In Python, "
              "save the weights instead: torch.save(model.state_dict(), path).");
    }
    return std::move(contents_);
  }

 private:
  void visit(const PickleValue& tagged, const std::string& name, size_t depth) {
    const PickleValue& value = without_type_tag(tagged);
    limits_.spend(name.size());
    if (auto tensor = archive_.tensor(value, depth == 0 ? "tensor" : name)) {
      add(std::move(*tensor));
    } else if (const auto entries = entries_of(value)) {
      if (!limits_.enter(value)) return;
      visit_entries(*entries, is_script_object(value), name, depth);
      limits_.leave();
    } else if (value.kind == ValueKind::Sequence) {
      if (!limits_.enter(value)) return;
      for (size_t i = 0; i < value.items.size(); ++i) {
        visit_child(*value.items[i], name, std::to_string(i), depth);
      }
      limits_.leave();
    } else if (value.kind == ValueKind::Call) {
      skip(value, name);
    }
  }

  void visit_entries(const std::vector<PickleValue*>& entries, bool scripted,
                     const std::string& name, size_t depth) {
    for (size_t i = 0; i + 1 < entries.size(); i += 2) {
      const PickleValue& key = *entries[i];
      const ValueKind kind = without_type_tag(*entries[i + 1]).kind;
      limits_.spend(0);
      // A script module's lists, such as an RNN's, only repeat its parameters.
      if (scripted && (kind == ValueKind::Sequence || kind == ValueKind::Dict)) continue;
      visit_child(*entries[i + 1], name,
                  key.kind == ValueKind::String ? std::string(key.text)
                  : key.kind == ValueKind::Int  ? std::to_string(key.integer)
                                                : concat('#', i / 2),
                  depth);
    }
  }

  void visit_child(const PickleValue& child, const std::string& name, const std::string& key,
                   size_t depth) {
    const size_t before = contents_.tensors.size();
    visit(child, depth == 0 ? key : name + '.' + key, depth + 1);
    if (depth == 0 && contents_.tensors.size() > before && contents_.tensors.back().name != key &&
        !is_script_object(archive_.root())) {
      contents_.sections.push_back(key);
    }
  }

  void add(StoredTensor tensor) {
    limits_.spend(256 + (16 * tensor.sizes.size()));
    if (!names_.insert(tensor.name).second) {
      fail_on(archive_.path(), "two tensors have the path ", quote(tensor.name),
              ", so it is ambiguous. Rename one in Python.");
    }
    contents_.tensors.push_back(std::move(tensor));
  }

  void skip(const PickleValue& value, const std::string& name) {
    limits_.spend(2000);
    const bool is_module = is_python_module(value);
    saw_module_ = saw_module_ || is_module;
    contents_.notes.push_back(skip_note(name, value) +
                              (is_module ? ": a whole pickled model; save its state_dict()" : ""));
  }

  TorchArchive& archive_;
  WalkLimits limits_;
  Contents contents_;
  std::unordered_set<std::string> names_;
  bool saw_module_ = false;
};

// Turns an archive's pickled value into an IValue, within limits that keep the work in proportion
// to the file.
class ObjectReader {
 public:
  explicit ObjectReader(TorchArchive& archive) : archive_(archive), limits_(archive) {}

  c10::IValue read(const PickleValue& tagged, const std::string& name) {
    const PickleValue& value = without_type_tag(tagged);
    limits_.spend(name.size() + value.text.size());
    switch (value.kind) {
      case ValueKind::Bool:
        return value.integer != 0;
      case ValueKind::Int:
        return value.integer;
      case ValueKind::Float:
        return std::bit_cast<double>(value.integer);
      case ValueKind::String:
        return std::string(value.text);
      case ValueKind::None:
        return {};
      default:
        break;
    }
    if (const auto stored = archive_.tensor(value, name)) {
      at::Tensor& tensor =
          tensors_[{stored->blob.get(), stored->start, stored->dtype, stored->sizes,
                    stored->strides, stored->conjugate, stored->negate}];
      if (!tensor.defined()) tensor = stored->read();
      return tensor;
    }
    const auto entries = entries_of(value);
    if ((!entries && value.kind != ValueKind::Sequence) || !limits_.enter(value)) {
      limits_.spend(2000);
      skipped_.push_back(skip_note(name, value));
      return {};
    }
    const c10::IValue result = entries ? read_dict(*entries, name) : read_sequence(value, name);
    limits_.leave();
    return result;
  }

  const std::vector<std::string>& skipped() const { return skipped_; }

 private:
  c10::IValue read_dict(const std::vector<PickleValue*>& entries, const std::string& name) {
    c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
    for (size_t i = 0; i + 1 < entries.size(); i += 2) {
      const c10::IValue key = read(*entries[i], name);
      if (!key.isString() && !key.isInt() && !key.isDouble() && !key.isBool()) {
        skipped_.push_back("skipped an entry whose key is neither text nor a number");
        continue;
      }
      dict.insert_or_assign(key, read(*entries[i + 1], key.isString() ? key.toStringRef() : name));
    }
    return dict;
  }

  c10::IValue read_sequence(const PickleValue& value, const std::string& name) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const PickleValue* item : value.items) list.push_back(read(*item, name));
    return value.is_tuple ? c10::IValue(c10::ivalue::Tuple::create(list.vec())) : c10::IValue(list);
  }

  using TensorKey = std::tuple<const Blob*, uint64_t, at::ScalarType, std::vector<int64_t>,
                               std::vector<int64_t>, bool, bool>;
  TorchArchive& archive_;
  WalkLimits limits_;
  std::map<TensorKey, at::Tensor> tensors_;
  std::vector<std::string> skipped_;
};

}  // namespace

Contents list_tensors(TorchArchive& archive) {
  return TensorLister(archive).list();
}

c10::IValue read_object(TorchArchive& archive) {
  ObjectReader reader(archive);
  c10::IValue value = reader.read(archive.root(), "");
  if (!reader.skipped().empty()) {
    rank_zero_warn(escape(archive.path().string()) + ": " + comma_list(reader.skipped(), 5) + '.');
  }
  return value;
}

}  // namespace torchrig::detail
