#include "torchrig/checkpoint/joint_write.h"

#include "torchrig/comm/together.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSaveCall = "Checkpoints::save";
constexpr uint64_t kRelayedBytes = 1 << 20;

// Collective. Each round carries a chunk, and writes that of the round before.
void relay_to_rank_zero(Team& team, int sender, const fs::path& path, uint64_t size) {
  std::optional<AtomicFile> copy;
  std::string chunk;
  for (uint64_t at = 0; at < size + kRelayedBytes; at += kRelayedBytes) {
    chunk = gather_results(&team, kSaveCall, [&]() -> std::string {
      if (team.rank() == 0) {
        AtomicFile& file = copy ? *copy : copy.emplace(path);
        file.write(chunk);
        if (at >= size) file.commit();
      }
      if (team.rank() != sender || at >= size) return {};
      return InputFile(path).read(at, std::min(kRelayedBytes, size - at));
    })[sender];
  }
}

}  // namespace

void JointWrite::operator()(const Snapshot& snapshot, Manifest manifest) const {
  const int rank = team != nullptr ? team->rank() : 0;
  fs::path apart;
  const AtExit tidy([&] {
    std::error_code ignored;
    if (!apart.empty()) fs::remove_all(apart, ignored);
    if (folder != nullptr) folder->end();
  });
  const Json begun = Json::parse(gather_results(team, kSaveCall, [&] {
    return folder != nullptr ? dump_json(Json::array({folder->begin(), folder->previous()})) : "";
  })[0]);
  const auto staging = begun[0].get<std::string>();
  fs::path target = run / staging;
  const std::vector<std::string> receipts = gather_results(team, kSaveCall, [&] {
    if (rank > 0 && !fs::exists(target))
      target = apart = run / concat(".torchrig-", stem_of_rank(rank));
    const fs::path previous = run / begun[1].get<std::string>();
    const FileRecords files =
        snapshot.write(target, shares_unchanged ? std::optional(previous) : std::nullopt);
    return dump_json({{"files", files}, {"is_apart", !apart.empty()}});
  });
  manifest.ranks = static_cast<int>(receipts.size());
  for (int writer = 0; writer < manifest.ranks; ++writer) {
    const Json receipt = Json::parse(receipts[writer]);
    for (const auto& [name, record] : receipt["files"].get<FileRecords>()) {
      manifest.files[name] = record;
      if (team != nullptr && receipt["is_apart"].get<bool>())
        relay_to_rank_zero(*team, writer, target / name, record.bytes);
    }
  }
  together(team, kSaveCall, [&] {
    if (folder != nullptr) folder->commit(staging, manifest);
  });
}

}  // namespace torchrig::detail
