#include "torchrig/module/key_matching.h"

#include <fnmatch.h>

#include <unordered_map>

#include <torch/csrc/jit/frontend/edit_distance.h>

#include "torchrig/core/text.h"
#include "torchrig/core/unset.h"
#include "torchrig/io/stored_tensor.h"

namespace torchrig::detail {
namespace {

constexpr size_t kMostKeysWithHints = 50;

// The candidate that differs from `name` by a prefix or by a few letters, if any.
const std::string* near_match(const std::string& name, const std::vector<std::string>& candidates) {
  const std::string* best = nullptr;
  size_t best_distance = (name.size() / 4) + 2;
  for (size_t i = 0; i < std::min<size_t>(candidates.size(), 2000); ++i) {
    const std::string& other = candidates[i];
    if (other.ends_with('.' + name) || name.ends_with('.' + other)) return &other;
    if (other.size() > name.size() + best_distance) continue;
    const size_t distance =
        torch::jit::ComputeEditDistance(name.c_str(), other.c_str(), best_distance);
    if (distance < best_distance) {
      best = &other;
      best_distance = distance;
    }
  }
  return best;
}

// One match of offered names against a module. It reads no value and changes nothing, so a load
// that is refused leaves the module as it was.
class KeyMatcher {
 public:
  KeyMatcher(const ModuleTree& tree, const Offer& offer, const LoadOptions& options)
      : tree_(tree),
        offer_(offer),
        options_(options),
        chosen_(tree.chosen(options.only)),
        source_of_(tree.slots.size()) {
    for (const auto& slot : tree.slots) slots_.emplace(slot.name, &slot);
    for (const TensorInfo& tensor : offer.tensors) names_.push_back(tensor.name);
  }

  KeyMatch match() && {
    match_.report.notes = offer_.notes;
    while (strip_prefix("module.") || strip_prefix("_orig_mod.")) {
    }
    for (size_t i = 0; i < names_.size(); ++i) place(i);
    for (const Unreadable& part : offer_.unreadable) {
      if (match_.pairs.empty() || is_wanted(part.name))
        fail_as(Error::Kind::File, offer_.origin, ": ", part.sentence(), '.');
    }
    find_missing();
    if (!passed_over_.empty())
      match_.report.notes.push_back("passed over tensors that are beside the weights: " +
                                    comma_list(passed_over_, 10));
    const LoadReport& report = match_.report;
    if (match_.pairs.empty() && !offer_.sections.empty() && !tree_.slots.empty()) {
      fail_as(Error::Kind::File, offer_.origin, ": it is ambiguous which entry holds the weights: ",
              escape(comma_list(offer_.sections, 20)), ". Choose one with LoadOptions::key.");
    }
    if (options_.strict &&
        !(report.missing.empty() && report.unexpected.empty() && report.misshapen.empty())) {
      fail_as(Error::Kind::File, describe_mismatch());
    }
    return std::move(match_);
  }

 private:
  // The wrappers of DDP and torch.compile put a prefix on every key.
  bool strip_prefix(const std::string& prefix) {
    size_t fit_now = 0;
    size_t fit_stripped = 0;
    size_t prefixed = 0;
    for (size_t i = 0; i < names_.size(); ++i) {
      const std::string& name = names_[i];
      if (!name.starts_with(prefix) && is_incidental(i)) continue;
      if (!name.starts_with(prefix)) return false;
      ++prefixed;
      fit_now += slots_.count(renamed(name));
      fit_stripped += slots_.count(renamed(name.substr(prefix.size())));
    }
    if (fit_now > fit_stripped || fit_now == prefixed) return false;
    for (std::string& name : names_) {
      if (name.starts_with(prefix)) name.erase(0, prefix.size());
    }
    stripped_ += prefix;
    match_.report.notes.push_back("removed the prefix " + quote(prefix) + " from every key");
    return true;
  }

  std::string renamed(const std::string& name) const {
    return options_.rename ? options_.rename(name) : name;
  }

  // A submodule that was compiled by itself has the wrapper's name in the middle of its keys.
  std::string name_in_module(std::string name) const {
    constexpr std::string_view kWrapper = "._orig_mod.";
    if (name.find(kWrapper) != std::string::npos && !slots_.contains(renamed(name))) {
      for (size_t at = 0; (at = name.find(kWrapper, at)) != std::string::npos;)
        name.erase(at, kWrapper.size() - 1);
    }
    return renamed(name);
  }

  bool is_incidental(size_t source) const {
    return !offer_.incidental.empty() && offer_.incidental[source];
  }

  // Whether the module has a tensor at or below that name of the file.
  bool is_wanted(std::string in_file) const {
    if (in_file.starts_with(stripped_)) in_file.erase(0, stripped_.size());
    const std::string name = name_in_module(in_file);
    if (is_skipped(name) || is_skipped(in_file)) return false;
    if (slots_.contains(name)) return true;
    const std::string below = name + '.';
    return offer_.unreadable.size() < 100 &&
           std::ranges::any_of(
               tree_.slots, [&](const auto& slot) { return slot.name.starts_with(below); });
  }

  bool is_skipped(const std::string& name) const {
    return offer_.left_out.contains(name) || is_listed(options_.skip, name);
  }

  void place(size_t source) {
    const std::string name = name_in_module(names_[source]);
    if ((name.empty() && options_.rename) || is_skipped(name) || is_skipped(names_[source])) {
      return;
    }
    const auto found = slots_.find(name);
    if (found == slots_.end()) {
      if (is_incidental(source)) {
        passed_over_.push_back(quote(name));
      } else {
        match_.report.unexpected.push_back(name);
      }
      return;
    }
    const ModuleTree::Slot& slot = *found->second;
    if (!chosen_[&slot - tree_.slots.data()]) return;
    const TensorInfo& tensor = offer_.tensors[source];
    const bool transposed = tensor.shape.size() == 2 && is_listed(options_.transpose, name);
    const auto shape = transposed ? std::vector{tensor.shape[1], tensor.shape[0]} : tensor.shape;
    auto& earlier = source_of_[slot.first];
    // Before 0.4, PyTorch had no scalars.
    const bool is_old_scalar = slot.tensor.dim() == 0 && shape == std::vector<int64_t>{1};
    if (slot.tensor.sizes() != at::IntArrayRef(shape) && !is_old_scalar) {
      match_.report.misshapen.push_back(name);
      shape_lines_ += concat("\n  ", quote(name), " has shape ", at::IntArrayRef(shape),
                             ", but the module's is ", slot.tensor.sizes(), '.');
      misshapen_.insert(slot.first);
    } else if (at::isComplexType(tensor.dtype) && !slot.tensor.is_complex()) {
      fail_as(Error::Kind::File, offer_.origin, ": ", quote(name),
              " is complex, but the module's is not.");
    } else if ((tensor.dtype == at::kChar) != (slot.tensor.scalar_type() == at::kChar) &&
               (std::ranges::count(names_, name + kScalesSuffix) > 0 ||
                std::ranges::count(tree_.slots, slot.name + kScalesSuffix,
                                   &ModuleTree::Slot::name) > 0)) {
      fail_as(
          Error::Kind::File, offer_.origin, ": ", quote(name),
          " is quantized either there or in the module, and not in both. A quantized program takes "
          "the weights of another from `torchrig quantize`.");
    } else if (!earlier) {
      earlier = source;
      match_.pairs.push_back({&tree_.slots[slot.first], source, transposed});
    } else if (!offer_.same_values(*earlier, source)) {
      fail_as(
          Error::Kind::File, offer_.origin, ": ", quote(names_[*earlier]), " and ",
          quote(names_[source]),
          " have different values, but are one tied tensor in the module. Untie them, or list one "
          "in LoadOptions::skip.");
    }
  }

  void find_missing() {
    std::unordered_set<size_t> skipped;
    for (const auto& slot : tree_.slots) {
      if (is_skipped(slot.name) || !chosen_[&slot - tree_.slots.data()]) skipped.insert(slot.first);
    }
    for (const auto& slot : tree_.slots) {
      if (source_of_[slot.first] || misshapen_.contains(slot.first) ||
          skipped.contains(slot.first) || !slot.is_persistent ||
          slot.key == "num_batches_tracked") {
        continue;
      }
      match_.report.missing.push_back(slot.name);
    }
  }

  std::string describe_mismatch() const {
    const LoadReport& report = match_.report;
    std::string text =
        offer_.origin + " does not fit the module, which is unchanged." + shape_lines_;
    for (size_t i = 0; i < report.missing.size(); ++i) {
      text += "\n  " + quote(report.missing[i]) + " is missing";
      const std::string* near =
          i < kMostKeysWithHints ? near_match(report.missing[i], report.unexpected) : nullptr;
      text += near != nullptr ? "; the nearest is " + quote(*near) + '.' : ".";
    }
    for (const std::string& name : report.unexpected)
      text += "\n  " + quote(name) + " is unexpected.";
    if (!report.notes.empty()) text += "\nNote: " + comma_list(report.notes, 10) + '.';
    return text +
           "\nTo leave a key out, list it in LoadOptions::skip. To map names, use "
           "LoadOptions::rename. To load only what fits, set LoadOptions::strict to false.";
  }

  const ModuleTree& tree_;
  const Offer& offer_;
  const LoadOptions& options_;
  std::vector<bool> chosen_;
  std::unordered_map<std::string, const ModuleTree::Slot*> slots_;
  std::vector<std::string> names_;
  std::vector<std::optional<size_t>> source_of_;
  std::unordered_set<size_t> misshapen_;
  std::string stripped_;
  std::vector<std::string> passed_over_;
  std::string shape_lines_;
  KeyMatch match_;
};

}  // namespace

KeyMatch match_keys(const ModuleTree& tree, const Offer& offer, const LoadOptions& options) {
  KeyMatch match = KeyMatcher(tree, offer, options).match();
  if (any_is_unset()) name_unset(tree.named_tensors());
  return match;
}

FileMatch match_file(const ModuleTree& tree, const TensorFile& whole_file,
                     const LoadOptions& options, LoadReport& report,
                     const std::unordered_set<std::string>& left_out) {
  const TensorFile file = whole_file.select(options.key);
  const Contents& contents = contents_of(file);
  const auto& stored = contents.tensors;
  if (contents.has_only_other_values) contents.require_whole(file.path());
  // Where all are NumPy's arrays, or an object's attributes, those are the weights.
  std::vector<bool> incidental;
  if (contents.format == "TorchScript" || !std::ranges::all_of(stored, &StoredTensor::incidental))
    std::ranges::transform(stored, std::back_inserter(incidental), &StoredTensor::incidental);
  KeyMatch match = match_keys(
      tree,
      {.origin = escape(file.path().string()),
       .tensors = file.tensors(),
       .same_values = [&](size_t a, size_t b) { return same_values(stored[a], stored[b]); },
       .sections = contents.sections,
       .notes = file.notes(),
       .left_out = left_out,
       .incidental = std::move(incidental),
       .unreadable = contents.unreadable},
      options);
  report = std::move(match.report);

  FileMatch result;
  for (const auto& pair : match.pairs) {
    StoredTensor& values = result.emplace_back(pair.slot, stored[pair.source]).second;
    if (pair.slot->tensor.dim() == 0) values.sizes = values.strides = {};
    if (pair.transposed) {
      std::ranges::reverse(values.sizes);
      std::ranges::reverse(values.strides);
    }
  }
  return result;
}

bool is_listed(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return name == pattern || name.starts_with(pattern.ends_with('.') ? pattern : pattern + '.') ||
           ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace torchrig::detail
