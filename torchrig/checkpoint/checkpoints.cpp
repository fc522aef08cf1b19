#include "torchrig/checkpoint/checkpoints.h"

#include <future>

#include <ATen/ATen.h>

#include "torchrig/checkpoint/capture.h"
#include "torchrig/checkpoint/joint_write.h"
#include "torchrig/checkpoint/restoration.h"
#include "torchrig/checkpoint/sigterm_flag.h"
#include "torchrig/comm/current.h"
#include "torchrig/comm/together.h"
#include "torchrig/core/debug.h"
#include "torchrig/core/warnings.h"
#include "torchrig/io/file.h"
#include "torchrig/parallel/registry.h"

namespace torchrig {

using detail::gather_results;
using detail::together;

// All ranks have one, and only rank 0 has a `folder`. While `writing` is valid, the background
// thread owns `folder`, `copy` and `writers`.
struct Checkpoints::State {
  std::filesystem::path path;
  CheckpointOptions options;
  detail::Run run;
  std::shared_ptr<detail::Team> team = detail::team_or_world(options.communicator, "Checkpoints");
  // The same ranks, for calls that are not in step with the program's.
  std::shared_ptr<detail::Team> writers = nullptr;
  std::unique_ptr<detail::CheckpointFolder> folder = nullptr;
  std::unique_ptr<detail::SigtermFlag> sigterm = nullptr;
  detail::Snapshot copy = {};
  std::future<void> writing = {};

  int rank() const { return team ? team->rank() : 0; }

  // All ranks are restored from rank 0's weights, which would mix up the models of several teams.
  void require_one_model(const detail::RunTensors& tensors) const {
    const auto ranks = options.communicator ? options.communicator->detail_team() : team;
    if (!ranks) return;
    detail::require_replicated_on(*ranks, tensors.parameters(),
                                  "Give Checkpoints the model's communicator, in "
                                  "CheckpointOptions, and a folder of its own.");
  }

  void finish_writing() {
    if (writing.valid()) writing.get();
  }

  void warn_before_saving(const std::map<std::string, double>& metrics) const {
    const std::string& metric = options.best.metric;
    if (!metric.empty() && !metrics.empty() && !metrics.contains(metric)) {
      detail::warn_once("save() was given metrics, but not " + detail::quote(metric) +
                        ", so this checkpoint cannot be kept as the best.");
    }
  }

  void write(detail::Snapshot snapshot, const std::map<std::string, double>& metrics,
             bool in_background) {
    detail::Manifest manifest{.metrics = metrics};
    if (snapshot.has_shares) manifest.version = detail::Manifest::kVersion;
    for (const auto& [name, part] : run.parts()) manifest.kinds[name] = part.kind;
    for (const auto& value : run.values()) manifest.values.insert(value.first);
    const detail::JointWrite joint{(in_background ? writers : team).get(), folder.get(), path,
                                   options.share_unchanged};
    if (!in_background) return joint(snapshot, manifest);
    copy = std::move(snapshot);
    writing = std::async(std::launch::async, [this, joint, manifest] { joint(copy, manifest); });
  }

  // `choose` runs on rank 0, and returns what `locate` turns into a whole checkpoint, or nothing.
  bool restore(detail::Restoration::Extent extent, const std::function<std::string()>& choose,
               const std::function<std::filesystem::path(const std::string&)>& locate) {
    constexpr const char* kCall = "Checkpoints::resume";
    const bool resumes = extent == detail::Restoration::Extent::kAll;
    const std::string chosen = gather_results(team.get(), kCall, [&] {
      if (resumes) run.note_start_of_values();
      finish_writing();
      run.require_ready();
      require_one_model(detail::RunTensors(run.parts()));
      return folder ? choose() : "";
    })[0];
    if (chosen.empty()) return false;
    const std::filesystem::path checkpoint = locate(chosen);
    detail::Undo undo;
    std::optional<detail::Restoration> restoration;
    std::optional<detail::Lineage> line;
    try {
      together(team.get(), kCall, [&] {
        if (!std::filesystem::exists(checkpoint)) {
          detail::fail_on(checkpoint, "rank 0 sees it, but rank ", rank(),
                          " does not. Use a file system that all hosts share.");
        }
        if (folder && resumes) line = folder->line_after(checkpoint);
        restoration.emplace(run, checkpoint, rank(), extent, undo).check_and_set_parts();
      });
      together(team.get(), kCall, [&] {
        if (restoration) restoration->set_tensors_and_values();
      });
    } catch (...) {
      undo.run();
      throw;
    }
    if (line) folder->set_line(std::move(*line));
    return true;
  }

  void restore_chosen(detail::Restoration::Extent extent, const std::filesystem::path& checkpoint) {
    const auto verify = [&] {
      if (!detail::holds_checkpoint(checkpoint)) {
        detail::fail_on(checkpoint, "not a checkpoint. Name one of the folders that ",
                        "list_checkpoints() or `torchrig inspect` finds in a run's folder.");
      }
      detail::Manifest::read(checkpoint).verify(checkpoint, detail::Manifest::Depth::kChecksums);
      return checkpoint.string();
    };
    restore(extent, verify, [&](const std::string& /*of_rank_zero*/) { return checkpoint; });
  }
};

std::shared_ptr<Checkpoints::State> Checkpoints::open(const std::filesystem::path& folder,
                                                      const CheckpointOptions& options,
                                                      std::vector<detail::CheckpointPart> parts) {
  if (options.keep < 0)
    detail::fail("CheckpointOptions::keep is ", options.keep, ". Use 1 or more, or 0 to keep all.");
  if (options.best.keep < 1)
    detail::fail("KeepBest::keep is ", options.best.keep, ". Use 1 or more.");
  auto state = std::make_shared<State>(
      State{detail::anchored(folder), options, detail::Run(std::move(parts))});
  State& s = *state;
  if (options.save_on_sigterm) s.sigterm = std::make_unique<detail::SigtermFlag>();
  together(s.team.get(), "Checkpoints", [&] {
    if (s.rank() == 0) s.folder = std::make_unique<detail::CheckpointFolder>(s.path, s.options);
  });
  if (s.team && options.background)
    s.writers = s.team->split(0, detail::Team::Transports::kOnlyGloo);
  return state;
}

Checkpoints::~Checkpoints() {
  try {
    state_->finish_writing();
  } catch (const std::exception& error) {
    if (state_->rank() == 0) warn("The last checkpoint was not saved. " + detail::reason(error));
  }
}

void Checkpoints::add_part(const std::string& name, detail::CheckpointPart part) {
  state_->run.add(name, std::move(part));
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
  return s.restore(
      detail::Restoration::Extent::kAll, [&] { return s.folder->find_newest(); },
      [&](const std::string& name) { return s.path / name; });
}

void Checkpoints::resume_from(const std::filesystem::path& checkpoint) {
  state_->restore_chosen(detail::Restoration::Extent::kAll, checkpoint);
}

void Checkpoints::load_weights(const std::filesystem::path& checkpoint) {
  state_->restore_chosen(detail::Restoration::Extent::kWeights, checkpoint);
}

void Checkpoints::save() {
  save({});
}

void Checkpoints::save(const std::map<std::string, double>& metrics) {
  constexpr const char* kCall = "Checkpoints::save";
  State& s = *state_;
  std::optional<detail::Capture> capture;
  // Debug mode may be on for some ranks only, and all must write on the same team.
  const std::vector<std::string> replies = gather_results(s.team.get(), kCall, [&] {
    s.finish_writing();
    s.run.require_ready();
    const auto& made = capture.emplace(s.run, s.rank(), s.team ? s.team->size() : 1);
    s.require_one_model(made.tensors());
    if (s.folder) s.warn_before_saving(metrics);
    return (debug_mode() ? 'd' : ' ') + (s.team && s.folder ? made.fingerprints() : "");
  });
  const bool in_background =
      s.options.background && std::ranges::none_of(replies, [](auto& r) { return r[0] == 'd'; });
  detail::Snapshot snapshot;
  together(s.team.get(), kCall, [&] {
    if (capture) snapshot = capture->snapshot(replies[0].substr(1));
    if (in_background) snapshot.copy_aside(s.copy);
  });
  s.write(std::move(snapshot), metrics, in_background);
}

std::optional<CheckpointInfo> Checkpoints::best() {
  State& s = *state_;
  if (s.options.best.metric.empty())
    detail::fail("best() needs a metric in CheckpointOptions::best.");
  const int64_t number = std::stoll(gather_results(s.team.get(), "Checkpoints::best", [&] {
    s.finish_writing();
    return std::to_string(s.folder ? s.folder->find_best() : 0);
  })[0]);
  if (number == 0) return std::nullopt;
  return detail::describe_checkpoint(s.path / detail::checkpoint_name(number), number);
}

void Checkpoints::wait() {
  together(state_->team.get(), "Checkpoints::wait", [&] { state_->finish_writing(); });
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
  detail::SigtermFlag::note_saved();
  return true;
}

}  // namespace torchrig
