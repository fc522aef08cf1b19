#include "torchrig/server/models/folder_model.h"

#include <algorithm>

#include "torchrig/server/models/method_binding.h"
#include "torchrig/server/models/text_description.h"

namespace torchrig::detail {

void FolderModel::bind(ProgramFile::Kind kind, const std::vector<MethodFacts>& facts,
                       const Description& description) {
  using enum ProgramFile::Kind;
  bind_methods(*this, kind, facts, description);
  for (ServedMethod& each : methods)
    each.binding.most_state_bytes = host_.options().max_state_bytes / 4;

  shares_state = description.has_shared_state;
  if (description.is_stateful && !shares_state) fail(kStateIsNotShared);
  can_keep_writes = !shares_state && kind != Native;
  has_own_state = can_keep_writes && std::ranges::any_of(methods, [](const ServedMethod& each) {
                    return each.writes.load();
                  });
  sequence_idle_time = std::chrono::ceil<ServerClock::duration>(
      description.sequence_idle_time.value_or(std::chrono::minutes(1)));
  const bool has_pairs = !description.state.empty() || !description.controls.empty();
  if (!shares_state && (has_pairs || has_own_state || kind == Script)) {
    sequencing = Sequencing::Kept;
  } else if (shares_state || kind == Exported) {
    sequencing = Sequencing::Ignored;
  }
}

void FolderModel::take_text(const Tokenizer& tokenizer, const Json& keys,
                            const std::vector<MethodFacts>& facts,
                            const std::filesystem::path& path) try {
  const auto main = std::ranges::find_if(facts, &MethodFacts::is_main);
  text = describe_text(keys, tokenizer, method(""), main != facts.end() && main->skips_padding);
} catch (const Error& error) {
  fail_on(path, error.what());
}

ResidencyStatistics FolderModel::residency() const {
  if (!entry()) return {};
  const HandleCore handle(entry());
  const PoolStats stats = handle.stats();
  return {stats.loads, stats.evictions, 0, stats.bytes_in_use, handle.is_resident()};
}

void FolderModel::bring_in_weights(bool pins) const {
  if (!entry()) return;
  const HandleCore handle(entry());
  try {
    // Only a pin waits for the weights.
    if (pins || handle.prefetch()) handle.pin();
  } catch (const Error& error) {
    if (pins || error.kind() != Error::Kind::Capacity) throw;
  }
  if (!pins && !is_pinned()) handle.unpin();
}

void FolderModel::warm(bool pins) {
  make_warm(pins);
  if (!is_warm_)
    host_.log().write(LogLevel::Info, "warm", name_,
                      is_pinned() ? "A version is warm, and pinned." : "A version is warm.");
  is_warm_ = true;
}

void FolderModel::evict() {
  if (entry() && !is_pinned()) HandleCore(entry()).evict();
}

}  // namespace torchrig::detail
