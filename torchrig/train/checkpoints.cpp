#include "torchrig/train/checkpoints.h"

#include <future>

#include <torch/csrc/jit/serialization/pickle.h>

#include "torchrig/core/debug.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/values.h"
#include "torchrig/core/warnings.h"
#include "torchrig/distributed/job.h"
#include "torchrig/io/file.h"
#include "torchrig/module/state_dict.h"
#include "torchrig/train/checkpoint_folder.h"
#include "torchrig/train/sigterm_flag.h"
#include "torchrig/train/value_codec.h"

namespace torchrig {
namespace {

constexpr const char* kStateTensors = "state.safetensors";

// Replaces the tensors with copies on the CPU. Memory is reused from `previous`, since touching
// fresh pages would cost more than the copy.
void copy_aside(NamedTensors& tensors, const NamedTensors& previous) {
  const at::NoGradGuard no_grad;
  const std::vector<size_t> first = detail::first_of_same(tensors.values());
  std::unordered_set<const void*> reused;
  for (size_t i = 0; i < tensors.size(); ++i) {
    at::Tensor& tensor = tensors[i].value();
    const at::Tensor* old = previous.find(tensors[i].key());
    if (first[i] != i) {
      tensor = tensors[first[i]].value();
    } else if (old != nullptr && old->sizes() == tensor.sizes() && old->dtype() == tensor.dtype() &&
               reused.insert(old->unsafeGetTensorImpl()).second) {
      tensor = old->copy_(tensor);
    } else {
      const c10::InferenceMode reusable(false);
      tensor = at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
    }
  }
}

}  // namespace

struct Checkpoints::State {
  using Parts = std::map<std::string, detail::CheckpointPart>;

  std::filesystem::path path;
  CheckpointOptions options;
  std::shared_ptr<detail::Job> job = detail::Job::for_call("Checkpoints");
  Parts parts = {};
  Parts values = {};
  std::optional<detail::CheckpointFolder> folder = {};  // On rank 0.
  std::unique_ptr<detail::SigtermFlag> sigterm = nullptr;
  bool has_looked = false;
  detail::Snapshot copy = {};
  std::future<void> writing = {};

  int rank() const { return job ? job->rank() : 0; }

  // Runs `work` on every rank, and returns each rank's result. If it throws on any, all throw.
  std::vector<std::string> together(const char* what,
                                    const std::function<std::string()>& work) const {
    if (!job) return {work()};
    std::string own;
    try {
      own = '+' + work();
    } catch (const std::exception& error) {
      own = '-' + detail::reason(error);
    }
    std::vector<std::string> results = job->gather_text(what, own);
    for (std::string& result : results) {
      if (result[0] == '-') throw Error(result.substr(1));
      result.erase(0, 1);
    }
    return results;
  }

  void finish_writing() {
    if (writing.valid()) writing.get();
  }

  c10::IValue own_state() const {
    const detail::Dict tracked = detail::make_dict();
    for (const auto& [name, value] : values) tracked.insert(name, value.get());
    // A loader that is not sharded has its own data, and so its own place, on each rank.
    const detail::Dict loaders = detail::make_dict();
    for (const auto& [name, part] : parts) {
      if (part.kind == "loader") loaders.insert(name, part.get());
    }
    return detail::make_dict(
        {{"random", detail::random_state_value()}, {"values", tracked}, {"loaders", loaders}});
  }

  detail::Snapshot take_snapshot() {
    const auto packed = together("Checkpoints::save", [&] {
      finish_writing();
      if (rank() == 0) return std::string();
      const std::vector<char> bytes = torch::jit::pickle_save(own_state());
      return std::string(bytes.begin(), bytes.end());
    });
    detail::Snapshot snapshot{
        .state = {{"parts", detail::Json::object()}, {"ranks", detail::Json::array()}},
        .files = {}};
    NamedTensors& tensors = snapshot.files[kStateTensors];
    for (const auto& [name, part] : parts) {
      const c10::IValue value = part.module ? c10::IValue(name + ".safetensors") : part.get();
      if (rank() > 0) continue;
      snapshot.state["parts"][name] = detail::encode_value(value, name, tensors);
      if (part.module) snapshot.files[value.toStringRef()] = state_dict(*part.module);
    }
    for (size_t r = 0; rank() == 0 && r < packed.size(); ++r) {
      const c10::IValue value =
          r == 0 ? own_state()
                 : torch::jit::pickle_load(std::vector(packed[r].begin(), packed[r].end()));
      snapshot.state["ranks"].push_back(
          detail::encode_value(value, detail::concat("ranks.", r), tensors));
    }
    return snapshot;
  }

  void write(detail::Snapshot snapshot, detail::CheckpointFolder& target) {
    if (!std::exchange(has_looked, true) && target.has_checkpoints()) {
      warn(detail::escape(path.string()) +
           " has checkpoints of an earlier run, and resume() was not called. New ones will "
           "displace them.");
    }
    if (!options.background || debug_mode()) {
      target.write(snapshot);
      return;
    }
    for (auto& [name, tensors] : snapshot.files) copy_aside(tensors, copy.files[name]);
    copy = std::move(snapshot);
    writing = std::async(std::launch::async, [this, &target] { target.write(copy); });
  }

  void restore(const std::filesystem::path& checkpoint) const {
    const detail::Json state =
        detail::read_json(detail::InputFile(checkpoint / detail::CheckpointFolder::kStateFile));
    const NamedTensors tensors = load_tensors(checkpoint / kStateTensors);
    for (const auto& entry : parts) {
      if (!state.at("parts").contains(entry.first)) {
        detail::fail_on(checkpoint, "it has no ", entry.first,
                        ". Give Checkpoints the parts that it was saved with.");
      }
    }
    // A rank that is new to the job takes the values of rank 0, and keeps its own generators.
    const bool is_new = std::cmp_greater_equal(rank(), state.at("ranks").size());
    const c10::IValue own = detail::decode_value(state["ranks"].at(is_new ? 0 : rank()), tensors);
    for (const auto& [name, part] : parts) {
      if (part.module) {
        load(*part.module, checkpoint / (name + ".safetensors"));
      } else if (part.kind == "loader") {
        part.set(detail::lookup(detail::lookup(own, "loaders"), name));
      } else {
        part.set(detail::decode_value(state["parts"][name], tensors));
      }
    }
    const detail::Dict tracked = detail::lookup(own, "values").toGenericDict();
    for (const auto& [name, value] : values) {
      try {
        if (tracked.contains(name)) value.set(tracked.at(name));
      } catch (const c10::Error&) {
        detail::fail_on(checkpoint, "its value ", detail::quote(name),
                        " has another type than the tracked one.");
      }
      if (!tracked.contains(name))
        rank_zero_warn("The checkpoint has no value " + detail::quote(name) +
                       ", so it stays as it is.");
    }
    if (!is_new) detail::set_random_state_value(detail::lookup(own, "random"));
  }
};

std::shared_ptr<Checkpoints::State> Checkpoints::open(const std::filesystem::path& folder,
                                                      const CheckpointOptions& options,
                                                      std::vector<detail::CheckpointPart> parts) {
  if (options.keep < 0)
    detail::fail("CheckpointOptions::keep is ", options.keep, ". Use 1 or more, or 0 to keep all.");
  auto state = std::make_shared<State>(State{folder, options});
  std::map<std::string, int> counts;
  for (auto& part : parts) {
    const int count = ++counts[part.kind];
    std::string name = count == 1 ? part.kind : detail::concat(part.kind, count);
    state->parts.emplace(std::move(name), std::move(part));
  }
  if (options.save_on_sigterm) state->sigterm = std::make_unique<detail::SigtermFlag>();
  state->together("Checkpoints", [&] {
    if (state->rank() == 0) state->folder.emplace(folder, options.keep);
    return std::string();
  });
  return state;
}

Checkpoints::~Checkpoints() {
  try {
    state_->finish_writing();
  } catch (const std::exception& error) {
    warn("The last checkpoint was not saved. " + detail::reason(error));
  }
}

void Checkpoints::track(const std::string& name, std::function<c10::IValue()> get,
                        std::function<void(const c10::IValue&)> set) {
  if (name.starts_with('$') || !state_->values
                                    .emplace(name, detail::CheckpointPart{.kind = "value",
                                                                          .get = std::move(get),
                                                                          .set = std::move(set)})
                                    .second) {
    detail::fail("The name ", detail::quote(name),
                 " is tracked already, or starts with $. Choose another.");
  }
}

bool Checkpoints::resume() {
  State& s = *state_;
  s.has_looked = true;
  const std::string newest = s.together("Checkpoints::resume", [&] {
    s.finish_writing();
    return s.folder ? s.folder->find_newest() : "";
  })[0];
  if (newest.empty()) return false;
  s.together("Checkpoints::resume", [&] {
    if (!std::filesystem::exists(s.path / newest)) {
      detail::fail_on(s.path / newest, "rank 0 sees it, but rank ", s.rank(),
                      " does not. Use a file system that all hosts share.");
    }
    s.restore(s.path / newest);
    return std::string();
  });
  return true;
}

void Checkpoints::save() {
  State& s = *state_;
  detail::Snapshot snapshot = s.take_snapshot();
  s.together("Checkpoints::save", [&] {
    if (s.folder) s.write(std::move(snapshot), *s.folder);
    return std::string();
  });
}

void Checkpoints::wait() {
  state_->together("Checkpoints::wait", [&] {
    state_->finish_writing();
    return std::string();
  });
}

bool Checkpoints::save_if_terminated() {
  if (!state_->sigterm)
    detail::fail("save_if_terminated() needs CheckpointOptions::save_on_sigterm.");
  int64_t anywhere = detail::SigtermFlag::arrived() ? 1 : 0;
  if (state_->job)
    state_->job->all_reduce("save_if_terminated", at::from_blob(&anywhere, {1}, at::kLong),
                            Reduce::Max);
  if (anywhere == 0) return false;
  save();
  wait();
  return true;
}

void Checkpoints::restore_tensor(const c10::IValue& saved, at::Tensor& tensor) {
  if (saved.isNone()) {
    tensor.reset();
  } else if (tensor.defined() && tensor.sizes() == saved.toTensor().sizes() &&
             tensor.dtype() == saved.toTensor().dtype()) {
    const c10::InferenceMode any_target;
    tensor.copy_(saved.toTensor());
  } else {
    tensor = saved.toTensor().to(tensor.defined() ? tensor.device() : at::kCPU,
                                 saved.toTensor().scalar_type(), false, /*copy=*/true);
  }
}

}  // namespace torchrig
