#include "torchrig/checkpoint/checkpoint_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <charconv>
#include <iomanip>
#include <ranges>
#include <thread>

#include "torchrig/core/warnings.h"
#include "torchrig/io/checksum.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

constexpr int kCheckpointVersion = 1;
constexpr const char* kCheckpointFormat = "torchrig.checkpoint";
constexpr const char* kManifestFile = "manifest.json";
constexpr std::string_view kNamePrefix = "checkpoint-";

// Not damage: passing over it would silently lose the newer run's work.
struct NewerFormat : Error {
  using Error::Error;
};

Json describe_file(const fs::path& path) {
  const InputFile file(path);
  return {{"bytes", file.size()}, {"xxh3", checksum(file, 0, file.size())}};
}

// The manifest's list of files.
Json read_manifest(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kManifestFile;
  Json manifest = read_json(InputFile(path));
  if (!manifest.is_object() || manifest["format"] != kCheckpointFormat ||
      !manifest["version"].is_number()) {
    fail_on(path, "not a checkpoint's manifest.");
  }
  if (manifest["version"] > kCheckpointVersion) {
    throw NewerFormat(escape(path.string()) +
                      ": a newer torchrig wrote this checkpoint. Upgrade torchrig to resume it.");
  }
  const Json& files = manifest["files"];
  if (!files.is_object() || !files.contains(CheckpointFolder::kStateFile))
    fail_on(path, "it lists no state.");
  for (const auto& entry : files.items()) {
    if (fs::path(entry.key()).filename() != entry.key())
      fail_on(path, "it lists a file outside its folder.");
  }
  return files;
}

void verify_checkpoint(const fs::path& checkpoint) {
  const Json files = read_manifest(checkpoint);
  for (const auto& [name, expected] : files.items()) {
    if (describe_file(checkpoint / name) != expected)
      fail_on(checkpoint / name, "its size or checksum is wrong.");
  }
}

// Readers have limits that writers lack.
void require_readable(const fs::path& checkpoint, const Snapshot& snapshot) {
  try {
    read_json(InputFile(checkpoint / CheckpointFolder::kStateFile));
    for (const auto& file : snapshot.files) static_cast<void>(TensorFile(checkpoint / file.first));
  } catch (const Error& error) {
    fail(
        "This checkpoint could not be resumed, so it is not kept. Track very many or deeply nested "
        "values "
        "as a few tensors. ",
        error.what());
  }
}

}  // namespace

CheckpointFolder::CheckpointFolder(fs::path path, int keep) : path_(std::move(path)), keep_(keep) {
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) fail_on(path_, "cannot make the folder: ", error.message(), '.');
  lock_ =
      Descriptor(::open((path_ / ".torchrig-lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0666));
  if (!lock_) fail_on(path_, "cannot write in the folder: ", errno_text(), '.');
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

std::map<int64_t, fs::path> CheckpointFolder::list() const {
  std::map<int64_t, fs::path> found;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(path_, error)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kNamePrefix) || name.size() < kNamePrefix.size() + 6) continue;
    int64_t number = 0;
    const auto [end, problem] =
        std::from_chars(name.data() + kNamePrefix.size(), name.data() + name.size(), number);
    if (problem == std::errc() && *end == '\0' && number < INT64_MAX)
      found.emplace(number, entry.path());
  }
  if (error) fail_on(path_, "cannot list the folder: ", error.message(), '.');
  return found;
}

std::string CheckpointFolder::find_newest() {
  const auto all = list();
  std::string problems;
  for (const auto& [number, checkpoint] : all | std::views::reverse) {
    if (!fs::exists(checkpoint / kManifestFile) && !fs::exists(checkpoint / kStateFile)) continue;
    try {
      verify_checkpoint(checkpoint);
      return checkpoint.filename();
    } catch (const NewerFormat&) {
      throw;
    } catch (const Error& error) {
      damaged_.insert(number);
      problems += concat("\n  ", error.what());
      warn(concat("Passing over a damaged checkpoint. ", error.what()));
    }
  }
  if (problems.empty()) return {};
  fail_on(path_, "all checkpoints are damaged. Restore one, or move them away to start afresh.",
          problems);
}

void CheckpointFolder::write(const Snapshot& snapshot) {
  const fs::path staging = path_ / ".torchrig-staging";
  const auto clear = [&] {
    std::error_code ignored;
    fs::remove_all(staging, ignored);
  };
  clear();
  const AtExit tidy(clear);
  write_json(snapshot.state, staging / kStateFile);
  Json files = {{kStateFile, describe_file(staging / kStateFile)}};
  for (const auto& [name, tensors] : snapshot.files) {
    save_tensors(tensors, staging / name);
    files[name] = describe_file(staging / name);
  }
  require_readable(staging, snapshot);
  write_json({{"format", kCheckpointFormat}, {"version", kCheckpointVersion}, {"files", files}},
             staging / kManifestFile);

  const auto name_next = [&] {
    return path_ / concat(kNamePrefix, std::setw(6), std::setfill('0'), last_number_ + 1);
  };
  // Listing takes longer with each checkpoint, and only a person can have added one.
  if (last_number_ == 0 || keep_ > 0 || fs::exists(name_next())) {
    const auto all = list();
    last_number_ = all.empty() ? 0 : all.rbegin()->first;
  }
  const fs::path target = name_next();
  if (::rename(staging.c_str(), target.c_str()) != 0)
    fail_on(target, "cannot create it: ", errno_text(), '.');
  ++last_number_;
  sync_folder(path_);
  if (keep_ > 0) prune();
}

// Removes only what a manifest lists, and the manifest last, so that a removal which is cut short
// is finished by the next one. Other files, and the folders that hold them, stay.
void CheckpointFolder::prune() {
  const auto all = list();
  int kept = 0;
  for (const auto& [number, checkpoint] : all | std::views::reverse) {
    Json files;
    try {
      files = read_manifest(checkpoint);
    } catch (const Error&) {
      continue;
    }
    if (kept < keep_ || fs::is_symlink(checkpoint)) {
      if (!damaged_.contains(number)) ++kept;
      continue;
    }
    for (const auto& entry : files.items()) ::unlink((checkpoint / entry.key()).c_str());
    ::unlink((checkpoint / kManifestFile).c_str());
    ::rmdir(checkpoint.c_str());
  }
}

}  // namespace torchrig::detail
