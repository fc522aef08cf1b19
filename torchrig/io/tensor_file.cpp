#include "torchrig/io/tensor_file.h"

#include <set>
#include <unordered_map>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"
#include "torchrig/io/formats.h"
#include "torchrig/io/pt2_archive.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/io/torch_archive.h"

namespace torchrig {

// The list of an open file. It does not change once made.
struct TensorFile::State {
  explicit State(detail::Contents listed) : contents(std::move(listed)), notes(contents.notes) {
    constexpr size_t kMostNamed = 5;
    const auto& unreadable = contents.unreadable;
    for (size_t i = 0; i < std::min(unreadable.size(), kMostNamed); ++i)
      notes.push_back("not read: " + unreadable[i].sentence());
    if (unreadable.size() > kMostNamed)
      notes.push_back(detail::concat("not read: ", unreadable.size() - kMostNamed, " more"));
  }

  std::optional<size_t> find(const std::string& name) const {
    std::call_once(indexed,
                   [&] { by_name = std::make_unique<detail::NameIndex>(contents.tensors); });
    return by_name->find(name);
  }

  detail::Contents contents;
  std::vector<std::string> notes;
  mutable std::once_flag indexed;
  mutable std::unique_ptr<detail::NameIndex> by_name;
};

namespace {

std::string default_section(const TensorFile& file) {
  std::vector<std::string> found;
  for (const std::string& name : contents_of(file).sections) {
    if (name == "state_dict" || name == "model" || name == "model_state_dict")
      found.push_back(name);
  }
  // Such as an object called "model" that has a tensor among its settings.
  const auto lacks_weights = [&](const std::string& section) {
    return std::ranges::none_of(contents_of(file).tensors,
                                [prefix = section + '.'](const auto& tensor) {
                                  return !tensor.incidental && tensor.name.starts_with(prefix);
                                });
  };
  if (found.size() > 1 && !std::ranges::all_of(found, lacks_weights))
    std::erase_if(found, lacks_weights);
  if (found.size() > 1) {
    detail::fail_on(file.path(),
                    "it is ambiguous which entry holds the weights: ", detail::comma_list(found),
                    ". Choose one with LoadOptions::key, or --key.");
  }
  return found.empty() ? "" : found[0];
}

[[noreturn]] void reject_key(const TensorFile& file, const std::string& key) {
  std::set<std::string> choices;
  for (const auto& tensor : contents_of(file).tensors) {
    choices.insert(detail::quote(tensor.name.substr(0, tensor.name.find('.'))));
  }
  detail::fail_on(file.path(), "it has no tensors under the key ", detail::quote(key),
                  ". The choices are: ", detail::comma_list({choices.begin(), choices.end()}, 20),
                  '.');
}

detail::Contents without_constants(detail::Contents program) {
  const size_t count =
      std::erase_if(program.tensors, [](const auto& tensor) { return tensor.incidental; }) +
      std::erase_if(program.unreadable,
                    [](const auto& part) { return part.name.starts_with("CONSTANTS."); });
  if (count > 0) {
    program.notes.push_back(detail::concat(
        "left out ", count,
        " constants that are not in the state dict; the key CONSTANTS selects them"));
  }
  return program;
}

detail::Contents section_of(const TensorFile& file, const std::string& section) {
  const detail::Contents& whole = contents_of(file);
  detail::Contents part{.format = whole.format, .metadata = whole.metadata, .notes = whole.notes};
  for (const auto& tensor : whole.tensors) {
    if (!tensor.name.starts_with(section + '.')) continue;
    part.tensors.push_back(tensor);
    part.tensors.back().name.erase(0, section.size() + 1);
  }
  for (const auto& [name, what] : whole.unreadable) {
    if (name.starts_with(section + '.')) {
      part.unreadable.push_back({name.substr(section.size() + 1), what});
    } else if (name == section || section.starts_with(name + '.')) {
      detail::fail_on(file.path(), detail::Unreadable{name, what}.sentence(), '.');
    } else if (part.notes.size() < 20) {
      part.notes.push_back("left out " + detail::quote(name) + ", which cannot be read");
    }
  }
  if (part.tensors.empty()) {
    part.require_whole(file.path());
    reject_key(file, section);
  }
  if (const size_t rest = whole.tensors.size() - part.tensors.size(); rest > 0) {
    part.notes.push_back(
        detail::concat("left out ", rest, " tensors outside ", detail::quote(section)));
  }
  return part;
}

}  // namespace

int64_t TensorInfo::numel() const {
  return c10::multiply_integers(shape);
}

int64_t TensorInfo::bytes() const {
  return numel() * static_cast<int64_t>(at::elementSize(dtype));
}

TensorFile::TensorFile(const std::filesystem::path& path)
    : path_(detail::anchored(path)), state_(std::make_shared<State>(detail::read_contents(path))) {
  const detail::Contents& contents = state_->contents;
  if (contents.tensors.empty() && !contents.unreadable.empty()) contents.require_whole(path);
}

const detail::Contents& contents_of(const TensorFile& file) {
  return file.state_->contents;
}

TensorFile TensorFile::select(const std::string& key) const {
  const std::string section = key.empty() ? default_section(*this) : key;
  if (section.empty() && format() != detail::kPt2Format) return *this;
  TensorFile result = *this;
  result.state_ = std::make_shared<State>(section.empty() ? without_constants(state_->contents)
                                                          : section_of(*this, section));
  return result;
}

const std::string& TensorFile::format() const {
  return state_->contents.format;
}

const Metadata& TensorFile::metadata() const {
  return state_->contents.metadata;
}

const std::vector<std::string>& TensorFile::notes() const {
  return state_->notes;
}

std::vector<TensorInfo> TensorFile::tensors() const {
  const auto& stored = state_->contents.tensors;
  const std::vector<size_t> first = detail::first_of_same(stored);
  std::vector<TensorInfo> infos;
  infos.reserve(stored.size());
  for (size_t i = 0; i < stored.size(); ++i) {
    infos.push_back({stored[i].name, stored[i].dtype, at::IntArrayRef(stored[i].sizes).vec(),
                     first[i] == i ? "" : stored[first[i]].name, stored[i].layout()});
  }
  return infos;
}

at::Tensor TensorFile::read(const std::string& name) const {
  const auto found = state_->find(name);
  if (!found) {
    for (const detail::Unreadable& part : state_->contents.unreadable) {
      if (part.name == name) detail::fail_on(path_, part.sentence(), '.');
    }
    detail::fail_on(path_, "it has no tensor ", detail::quote(name),
                    ". `torchrig inspect` lists those that it has.");
  }
  const detail::StoredTensor& stored = state_->contents.tensors[*found];
  stored.verify();
  return stored.read();
}

NamedTensors TensorFile::read_all(bool map) const {
  state_->contents.require_whole(path_);
  const auto& stored = state_->contents.tensors;
  const std::vector<size_t> first = detail::first_of_same(stored);
  std::unordered_map<const detail::InputFile*, std::shared_ptr<detail::Mapping>> mappings;
  std::vector<std::pair<const detail::StoredTensor*, at::Tensor>> to_read;
  NamedTensors tensors("Tensor");
  for (size_t i = 0; i < stored.size(); ++i) {
    const detail::StoredTensor& entry = stored[i];
    const uint64_t offset = entry.blob->offset + entry.start;
    if (first[i] == i) entry.verify();
    at::Tensor tensor;
    if (first[i] != i) {
      tensor = tensors[first[i]].value();
    } else if (entry.blob->sparse) {
      tensor = entry.read();
    } else if (map && entry.blob->is_in_file() && entry.numel() > 0 &&
               offset % at::elementSize(entry.dtype) == 0) {
      auto& mapping = mappings[entry.blob->file.get()];
      if (!mapping) {
        mapping = entry.blob->file->map();
        // A fault then reads megabytes at a time, and not the disk's usual read-ahead.
        ::madvise(mapping->data(), mapping->size(), MADV_HUGEPAGE);
      }
      tensor = entry.view_in(at::from_blob(
          mapping->data() + offset, {static_cast<int64_t>(entry.extent())},
          [mapping](void* /*data*/) {}, at::kByte));
    } else {
      tensor = to_read.emplace_back(&entry, at::empty(entry.sizes, entry.dtype)).second;
    }
    tensors.insert(entry.name, std::move(tensor));
  }
  detail::read_all_into(to_read);
  return tensors;
}

NamedTensors load_tensors(const std::filesystem::path& path, const std::string& key) {
  return TensorFile(path).select(key).read_all();
}

c10::IValue load_object(const std::filesystem::path& path) {
  const auto file = std::make_shared<const detail::InputFile>(path);
  const detail::Format format = detail::sniff(*file);
  if (format != detail::Format::Zip && format != detail::Format::Pickle) {
    detail::fail_on(path, "not a file from torch.save. Read it with load_tensors().");
  }
  detail::TorchArchive archive(file, format == detail::Format::Zip);
  return detail::read_object(archive);
}

}  // namespace torchrig
