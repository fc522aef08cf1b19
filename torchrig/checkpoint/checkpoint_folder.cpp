#include "torchrig/checkpoint/checkpoint_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <random>
#include <ranges>
#include <thread>

#include "torchrig/checkpoint/saved_checkpoint.h"
#include "torchrig/core/warnings.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStagingFolder = ".torchrig-staging";

// Only what the manifest lists, and the manifest last, so that a removal which is cut short is
// finished by the next one. Other files, and the folders that hold them, stay.
void remove_checkpoint(const fs::path& checkpoint, const Manifest& manifest) {
  if (fs::is_symlink(checkpoint)) return;
  for (const auto& file : manifest.files) ::unlink((checkpoint / file.first).c_str());
  ::unlink((checkpoint / kManifestFile).c_str());
  ::rmdir(checkpoint.c_str());
}

}  // namespace

CheckpointFolder::CheckpointFolder(fs::path path, const CheckpointOptions& options)
    : path_(std::move(path)), options_(options) {
  std::random_device random;
  line_.run = concat(std::hex, (uint64_t{random()} << 32U) | random());
  if (const KeepBest& best = options.best; !best.metric.empty())
    line_.rules.push_back({best.metric, best.higher_is_better, best.keep});
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) fail_on(path_, "cannot make the folder: ", SystemCause{error}, '.');
  lock_ =
      Descriptor(::open((path_ / ".torchrig-lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0666));
  if (!lock_) fail_on(path_, "cannot write in the folder: ", SystemCause(), '.');
  // A job that was just killed may hold the lock for a moment longer.
  for (int tries = 0; ::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0; ++tries) {
    if (errno != EWOULDBLOCK) {
      warn(escape(path_.string()) + " cannot be locked, so a second job there would go unnoticed.");
      break;
    }
    if (tries == 40)
      fail_on(path_, "another job is using this folder. End that job, or choose another folder.");
    std::this_thread::sleep_for(std::chrono::milliseconds(25));
  }
}

std::string CheckpointFolder::why_not_whole(int64_t number, const fs::path& checkpoint) {
  try {
    Manifest::read(checkpoint).verify(checkpoint, Manifest::Depth::kChecksums);
    whole_.insert(number);
    return {};
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::NewerFormat) throw;
    damaged_.insert(number);
    warn(concat("Passing over a damaged checkpoint. ", error.what()));
    return error.what();
  }
}

std::string CheckpointFolder::find_newest() {
  const auto all = numbered_folders(path_);
  std::string problems;
  for (const auto& [number, checkpoint] : all | std::views::reverse) {
    if (!holds_checkpoint(checkpoint)) continue;
    const std::string problem = why_not_whole(number, checkpoint);
    if (problem.empty()) return checkpoint.filename();
    problems += "\n  " + problem;
  }
  if (problems.empty()) return {};
  fail_on(path_, "all checkpoints are damaged. Restore one, or move them away to start afresh.",
          problems);
}

int64_t CheckpointFolder::find_best() {
  const std::string newest = has_saved_ || !line_.ancestors.empty() ? "" : find_newest();
  const Lineage line = newest.empty() ? line_ : line_after(path_ / newest);
  for (const int64_t number : ranking(manifests_of(line), line.rules.at(0))) {
    if (!damaged_.contains(number) &&
        why_not_whole(number, path_ / checkpoint_name(number)).empty())
      return number;
  }
  return 0;
}

Lineage CheckpointFolder::line_after(const fs::path& checkpoint) const {
  Lineage line = line_;
  std::error_code ignored;
  for (const auto& [number, own] : numbered_folders(path_)) {
    if (fs::equivalent(own, checkpoint, ignored))
      line.continue_from(number, Manifest::read(checkpoint).line);
  }
  // Otherwise the list would grow with each restart.
  std::set<std::string> left;
  for (const auto& entry : manifests_of(line)) left.insert(entry.second.line.run);
  std::erase_if(line.ancestors, [&](const auto& entry) { return !left.contains(entry.first); });
  return line;
}

Manifests CheckpointFolder::manifests_of(const Lineage& line) const {
  Manifests manifests;
  for (const auto& [number, checkpoint] : numbered_folders(path_)) {
    try {
      if (checkpoint.filename() != checkpoint_name(number)) continue;
      Manifest manifest = Manifest::read(checkpoint);
      if (line.has(number, manifest.line)) manifests.emplace(number, std::move(manifest));
    } catch (const Error&) {
      continue;
    }
  }
  return manifests;
}

CheckpointFolder::Stamp CheckpointFolder::stamp() const {
  struct stat info{};
  ::stat(path_.c_str(), &info);
  return {info.st_mtim.tv_sec, info.st_mtim.tv_nsec, info.st_nlink};
}

std::string CheckpointFolder::begin() {
  // Listing takes longer with each checkpoint, and only a person can have added one.
  if (stamp() != after_last_save_ || fs::exists(path_ / checkpoint_name(last_number_ + 1))) {
    std::error_code error;
    fs::create_directories(path_, error);
    const auto all = numbered_folders(path_);
    last_number_ = all.empty() ? 0 : all.rbegin()->first;
  }
  end();
  const std::string staging = concat(kStagingFolder, '/', ::getpid(), '-', std::random_device()());
  std::error_code error;
  fs::create_directories(path_ / staging, error);
  if (error) fail_on(path_, "cannot write in the folder: ", SystemCause{error}, '.');
  return staging;
}

void CheckpointFolder::commit(const std::string& staging, Manifest manifest) {
  manifest.line = line_;
  manifest.write(path_ / staging);
  const fs::path target = path_ / checkpoint_name(last_number_ + 1);
  if (::rename((path_ / staging).c_str(), target.c_str()) != 0)
    fail_on(target, "cannot create it: ", SystemCause(), '.');
  whole_.insert(++last_number_);
  has_saved_ = true;
  sync_folder(path_);
  if (options_.keep > 0) prune();
}

void CheckpointFolder::end() {
  std::error_code ignored;
  fs::remove_all(path_ / kStagingFolder, ignored);
  after_last_save_ = stamp();
}

// Those before the one that was resumed may be another run's. And that one may have been kept as
// the best, by a metric that this run does not rank by.
bool CheckpointFolder::may_be_needed(int64_t number, const Manifest& manifest) const {
  return number != line_.ancestors.at("") ||
         std::ranges::any_of(manifest.metrics, [&](const auto& metric) {
           return std::ranges::count(line_.rules, metric.first, &BestRule::metric) == 0;
         });
}

void CheckpointFolder::prune() {
  Manifests line = manifests_of(line_);
  std::set<int64_t> kept;
  int newest = 0;
  for (auto& [number, manifest] : line | std::views::reverse) {
    if (newest < options_.keep) {
      kept.insert(number);
      if (!damaged_.contains(number)) ++newest;
    }
    if (!manifest.line.run.empty() || kept.contains(number)) continue;
    try {
      if (may_be_needed(number, manifest)) {
        kept.insert(number);
      } else {
        manifest = SavedCheckpoint(path_ / checkpoint_name(number), 0).manifest();
      }
    } catch (const Error&) {
      kept.insert(number);
    }
  }
  kept.merge(worth_keeping(line, line_.rules, [&](int64_t number) {
    return !damaged_.contains(number) &&
           (whole_.contains(number) ||
            why_not_whole(number, path_ / checkpoint_name(number)).empty());
  }));
  for (const auto& [number, manifest] : line) {
    if (!kept.contains(number)) remove_checkpoint(path_ / checkpoint_name(number), manifest);
  }
}

}  // namespace torchrig::detail
