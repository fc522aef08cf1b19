#include "torchrig/server/workers/remote_weights.h"

#include <ATen/ATen.h>

#include "torchrig/core/storage.h"
#include "torchrig/module/evaluation.h"
#include "torchrig/pool/row_lookup.h"

namespace torchrig::detail {

RemoteWeights::RemoteWeights(const ModuleView& module, const ProgramFile& file, Exchange& exchange,
                             std::byte* arena, at::Device device)
    : exchange_(exchange),
      arena_(arena),
      device_(device),
      weights_(ModuleTree(module),
               file.kind == ProgramFile::Kind::Native ? std::filesystem::path() : file.path, {},
               false, device, INT64_MAX, file.path.filename()),
      places_(weights_.regions().size(), kAbsent) {
  for (const auto& node : weights_.tree().nodes) set_training(node.module, false);
  weights_.rest();
}

void RemoteWeights::follow(const message::Offsets& places, bool streams) {
  streams_ = streams;
  for (Region& region : weights_.regions()) {
    int64_t& place = places_[region.index];
    if (place == kOwn || place == places.at(region.index)) continue;
    place = places[region.index];
    place == kAbsent ? weights_.make_absent(region) : make_present(region.storage, arena_ + place);
  }
}

void RemoteWeights::touch() const {
  constexpr int64_t kFaultAround = 64 << 10;
  for (const Region* region : weights_.order()) {
    const int64_t place = places_[region->index];
    for (int64_t at = 0; device_.is_cpu() && place >= 0 && at < region->bytes; at += kFaultAround)
      static_cast<void>(*static_cast<volatile std::byte*>(arena_ + place + at));
  }
}

void RemoteWeights::open_pipeline(std::optional<Pipeline>& pipeline) {
  if (streams_ || std::ranges::count(places_, kAbsent) > 0) pipeline.emplace(weights_, *this);
}

void RemoteWeights::take_over(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  Region* region = weights_.find(tensor);
  if (region == nullptr || places_[region->index] == kOwn) return;
  if (places_[region->index] == kAbsent) ask(message::Need{{static_cast<int64_t>(region->index)}});
  places_[region->index] = kOwn;
  const NoInterception hidden;
  make_present(region->storage,
               at::empty({0}, tensor.options().dtype(at::kByte)).set_(region->storage).clone());
}

void RemoteWeights::hold(const std::vector<Region*>& regions) {
  mutex_.lock();
  message::Need need;
  for (const Region* region : regions) need.regions.push_back(static_cast<int64_t>(region->index));
  if (std::ranges::any_of(need.regions, [&](int64_t index) { return places_[index] == kAbsent; }))
    ask(std::move(need));
}

void RemoteWeights::let_go(const std::vector<Region*>& /*regions*/) {
  mutex_.unlock();
}

at::Tensor RemoteWeights::look_up_early(Region& region, const at::Tensor& table,
                                        const at::Tensor& indices) {
  const std::scoped_lock lock(mutex_);
  if (!device_.is_cpu() || places_[region.index] != kAbsent) return {};
  weights_.wake();
  const AtExit close([&] { weights_.rest(); });
  if (weights_.source_has_changed()) return {};
  at::Tensor rows = look_up_in_source(region, table, indices);
  if (rows.defined()) ask(message::Postpone{static_cast<int64_t>(region.index)});
  return rows;
}

void RemoteWeights::ask(message::Any question) {
  // The front may now overwrite what earlier operators read.
  if (has_streams(device_)) current_stream(device_).synchronize();
  exchange_.send(std::move(question));
  const std::optional<message::Any> answer = exchange_.receive();
  const auto* given = answer ? std::get_if<message::Places>(&*answer) : nullptr;
  if (given == nullptr) fail("The weights did not arrive.");
  follow(given->places, streams_);
}

}  // namespace torchrig::detail
