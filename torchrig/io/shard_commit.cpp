#include "torchrig/io/shard_commit.h"

#include <algorithm>
#include <iomanip>
#include <random>

#include "torchrig/io/shards.h"

namespace torchrig::detail {
namespace {

constexpr const char* kInterimMark = ".torchrig-";

std::string without_ending(const std::string& name, const std::string& ending) {
  return name.substr(0, name.size() - ending.size());
}

void remove_earlier(const std::filesystem::path& old) {
  std::error_code error;
  std::filesystem::remove(old, error);
  if (error) fail_on(old, "cannot remove this earlier version: ", SystemCause{error}, '.');
}

// A file system without hard links gets a copy.
void give_second_name(const std::filesystem::path& file, const std::filesystem::path& name) {
  remove_earlier(name);
  if (::link(file.c_str(), name.c_str()) == 0) return;
  const InputFile source(file);
  AtomicFile copy(name);
  const auto bytes = source.map();
  copy.write({bytes->data(), bytes->size()});
  copy.commit();
}

std::vector<std::filesystem::path> paths_of(const std::deque<AtomicFile>& files) {
  std::vector<std::filesystem::path> paths;
  paths.reserve(files.size());
  for (const AtomicFile& file : files) paths.push_back(file.path());
  return paths;
}

}  // namespace

ShardedName::ShardedName(std::filesystem::path whole, std::string ending)
    : whole_(std::move(whole)), ending_(std::move(ending)) {}

std::filesystem::path ShardedName::shard(size_t number, size_t count) const {
  if (count == 1) return whole_;
  return concat(without_ending(whole_, ending_), '-', std::setfill('0'), std::setw(5), number,
                "-of-", std::setw(5), count, ending_);
}

// A reader takes the whole file if there is one, and else the index.
void ShardedName::commit(std::deque<AtomicFile>& files, const WriteIndex& write_index) const {
  if (files.size() > 1 &&
      std::ranges::any_of(files, [](const AtomicFile& file) { return exists(file.path()); })) {
    commit_over_shards(files, write_index);
  } else {
    for (AtomicFile& file : files) file.commit();
  }
  if (files.size() > 1) write_index(paths_of(files));
  remove_earlier(files.size() > 1 ? whole_ : index());
  remove_other_shards(files.size());
}

// The old index has these very names. So it first gives way to one with interim names.
void ShardedName::commit_over_shards(std::deque<AtomicFile>& files,
                                     const WriteIndex& write_index) const {
  const std::string mark = concat(kInterimMark, std::random_device()());
  std::vector<std::filesystem::path> interim;
  for (AtomicFile& file : files)
    file.commit_as(interim.emplace_back(without_ending(file.path(), ending_) + mark + ending_));
  write_index(interim);
  for (size_t i = 0; i < files.size(); ++i) give_second_name(interim[i], files[i].path());
  sync_folder(anchored(whole_).parent_path());
}

void ShardedName::remove_other_shards(size_t count) const {
  const std::string interim_start = without_ending(whole_.filename(), ending_) + kInterimMark;
  std::vector<std::filesystem::path> stale;
  for (const auto& entry : std::filesystem::directory_iterator(anchored(whole_).parent_path())) {
    const std::optional<ShardName> shard = parse_shard_name(entry.path().filename());
    if (!shard) continue;
    if (shard->whole == whole_.filename()
            ? count == 1 || shard->count != count
            : shard->whole.starts_with(interim_start) && shard->whole.ends_with(ending_))
      stale.push_back(entry.path());
  }
  for (const auto& old : stale) remove_earlier(old);
}

}  // namespace torchrig::detail
