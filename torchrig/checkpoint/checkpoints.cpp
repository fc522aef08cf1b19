#include "torchrig/checkpoint/checkpoints.h"

#include <future>

#include <ATen/ATen.h>

#include "torchrig/checkpoint/restoration.h"
#include "torchrig/checkpoint/sigterm_flag.h"
#include "torchrig/comm/current.h"
#include "torchrig/core/debug.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/warnings.h"
#include "torchrig/io/file.h"
#include "torchrig/parallel/registry.h"

namespace torchrig {
namespace {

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

// All ranks have one, and only rank 0 has a `folder`. While `writing` is valid, the background
// thread owns `folder` and `copy`.
struct Checkpoints::State {
  std::filesystem::path path;
  CheckpointOptions options;
  detail::RunState run;
  std::shared_ptr<detail::Team> team = detail::team_or_world(options.communicator, "Checkpoints");
  std::optional<detail::CheckpointFolder> folder = {};  // On rank 0.
  std::unique_ptr<detail::SigtermFlag> sigterm = nullptr;
  bool has_looked = false;
  detail::Snapshot copy = {};
  std::future<void> writing = {};

  int rank() const { return team ? team->rank() : 0; }

  // Runs `work` on every rank, and returns each rank's result. If it throws on any, all throw.
  std::vector<std::string> together(const char* what,
                                    const std::function<std::string()>& work) const {
    if (!team) return {work()};
    std::string own;
    try {
      own = '+' + work();
    } catch (const std::exception& error) {
      own = '-' + detail::reason(error);
    }
    std::vector<std::string> results = team->gather_text(what, own);
    for (std::string& result : results) {
      if (result[0] == '-') throw Error(result.substr(1));
      result.erase(0, 1);
    }
    return results;
  }

  // All ranks are restored from rank 0's weights, which would mix up the models of several teams.
  void require_one_model() const {
    const auto ranks = options.communicator ? options.communicator->detail_team() : team;
    if (!ranks) return;
    detail::require_replicated_on(*ranks, run.parameters(),
                                  "Give Checkpoints the model's communicator, in "
                                  "CheckpointOptions, and a folder of its own.");
  }

  void finish_writing() {
    if (writing.valid()) writing.get();
  }

  // Each rank's own state, but that of rank 0.
  std::vector<std::string> collect_own_states() {
    const std::string of_rank_zero = together("Checkpoints::save", [&] {
      finish_writing();
      require_one_model();
      return team && rank() == 0 ? run.fingerprints() : std::string();
    })[0];
    return together("Checkpoints::save", [&] {
      return rank() == 0 ? std::string() : run.pack_own_state(rank(), of_rank_zero);
    });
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
};

std::shared_ptr<Checkpoints::State> Checkpoints::open(const std::filesystem::path& folder,
                                                      const CheckpointOptions& options,
                                                      std::vector<detail::CheckpointPart> parts) {
  if (options.keep < 0)
    detail::fail("CheckpointOptions::keep is ", options.keep, ". Use 1 or more, or 0 to keep all.");
  auto state = std::make_shared<State>(State{folder, options, detail::RunState(std::move(parts))});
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
  state_->run.track(name, {.kind = "value", .get = std::move(get), .set = std::move(set)}, false);
}

void Checkpoints::track_variable(const std::string& name, std::function<c10::IValue()> get,
                                 std::function<void(const c10::IValue&)> set) {
  state_->run.track(name, {.kind = "value", .get = std::move(get), .set = std::move(set)}, true);
}

bool Checkpoints::resume() {
  State& s = *state_;
  if (!std::exchange(s.has_looked, true)) s.run.note_start_of_values();
  const std::string newest = s.together("Checkpoints::resume", [&] {
    s.finish_writing();
    s.require_one_model();
    return s.folder ? s.folder->find_newest() : "";
  })[0];
  if (newest.empty()) return false;
  detail::Undo undo;
  std::optional<detail::Restoration> restoration;
  try {
    s.together("Checkpoints::resume", [&] {
      if (!std::filesystem::exists(s.path / newest)) {
        detail::fail_on(s.path / newest, "rank 0 sees it, but rank ", s.rank(),
                        " does not. Use a file system that all hosts share.");
      }
      restoration.emplace(s.run, s.path / newest, s.rank(), undo).check_and_set_parts();
      return std::string();
    });
    s.together("Checkpoints::resume", [&] {
      if (restoration) restoration->set_tensors_and_values();
      return std::string();
    });
  } catch (...) {
    undo.run();
    throw;
  }
  return true;
}

void Checkpoints::save() {
  State& s = *state_;
  const std::vector<std::string> packed = s.collect_own_states();
  s.together("Checkpoints::save", [&] {
    detail::Snapshot snapshot = s.run.snapshot(s.rank(), packed);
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
  if (state_->team)
    state_->team->all_reduce("save_if_terminated", at::from_blob(&anywhere, {1}, at::kLong),
                             Reduce::Max);
  if (anywhere == 0) return false;
  save();
  wait();
  return true;
}

}  // namespace torchrig
