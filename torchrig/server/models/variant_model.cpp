#include "torchrig/server/models/variant_model.h"

#include <algorithm>

#include "torchrig/server/scheduling/text_model.h"

namespace torchrig::detail {
namespace {

bool has_been_replaced(const FileModel& base, const NotedBase& noted) {
  const FileStamp& now = base.remote().file.stamp;
  if (!noted.stamp || noted.stamp == now) return false;
  if (noted.whole_digest) return noted.whole_digest != base.digest();
  // One that has grown was still being written.
  return !now.is_same_file(noted.stamp) ||
         (now.modified_ns != noted.stamp.modified_ns && now.size <= noted.stamp.size);
}

PooledVariant load_variant(const std::string& name, const VersionFiles& files,
                           const Description& description, const FileModel& base,
                           const NotedBase& noted) {
  constexpr const char* kCure = R"(put "follow_base": true in its model.json)";
  if (!base.remote().entry || base.shares_state)
    fail_on(files.json, "its base ", quote(description.base),
            base.shares_state ? R"( has "shared_state", so variants would see each other's writes.)"
                              : " is native code, whose weights cannot be changed.",
            " Give it another base.");
  if (description.inputs || description.outputs || !description.state.empty() ||
      description.has_shared_state || description.is_stateful || !description.controls.empty())
    fail_on(files.json, "a variant has the inputs, outputs and state of its base. Take them out.");
  if (!description.text.empty() && !base.text)
    fail_on(files.json, "it has keys for text, but its base has no \"task\". Give the base one.");
  if (description.text.contains("pad_id") || description.text.contains("max_length"))
    fail_on(files.json, "a variant has the pad_id and max_length of its base. Take them out.");
  VariantSource source = VariantSource::read(files.path.parent_path());
  if (source.path != files.path || (source.file && source.file->stamp() != files.stamp))
    throw FileHasChanged();
  if (!description.follows_base && !source.base_digest && has_been_replaced(base, noted))
    fail_on(files.path, "its base has been replaced since it came. Train it on this one. If it is ",
            "right on both, ", kCure, '.');
  return {*base.remote().entry,
          std::move(source),
          {description.follows_base, description.prefix},
          noted.digest,
          name,
          kCure};
}

// For the outputs that the base's description lists, with its own number of labels.
void widen_ports(ServedMethod& method, const MethodFacts& facts, const VariantMatch::Method& own) {
  for (OutputPort& port : method.binding.outputs) {
    const bool has_name =
        std::ranges::count(facts.outputs, port.served.name, &ServedTensor::name) > 0;
    const size_t place = port.place.value_or(facts.outputs.size());
    const auto width = own.widths.find(
        has_name || place >= facts.outputs.size() ? port.served.name : facts.outputs[place].name);
    if (width == own.widths.end() || port.served.shape.empty() || port.reshape) continue;
    port.served.shape.back() = width->second;
    const auto shown = std::ranges::find(method.outputs, port.served.name, &ServedTensor::name);
    if (shown != method.outputs.end()) *shown = port.served;
  }
}

}  // namespace

VariantModel::VariantModel(ModelHost& host, std::string name, const VersionFiles& files,
                           const Description& description, const std::shared_ptr<FileModel>& base,
                           const NotedBase& noted)
    : FolderModel(host, std::move(name)),
      base_(base),
      file_{files.path, files.stamp},
      variant_(load_variant(name_, files, description, *base, noted)) {
  platform = base->platform;
  identity = files.identity() + base->identity;
  base_name = description.base;
  const auto matched = [&](const std::string& method) -> const VariantMatch::Method* {
    const auto found = std::ranges::find(variant_.methods, method, &VariantMatch::Method::name);
    return found != variant_.methods.end() ? &*found : nullptr;
  };
  std::vector<MethodFacts> facts = base->facts();
  for (MethodFacts& method : facts) {
    const VariantMatch::Method* own = matched(method.name);
    for (ServedTensor& output : method.outputs) {
      if (own != nullptr && own->widths.contains(output.name))
        output.shape.back() = own->widths.at(output.name);
    }
  }
  Description whole = base->description();
  if (description.max_batch) whole.max_batch = description.max_batch;
  if (description.sequence_idle_time) whole.sequence_idle_time = description.sequence_idle_time;
  try {
    bind(base->remote().file.kind, facts, whole);
  } catch (const Error& error) {
    fail_on(files.json, error.what());
  }
  for (ServedMethod& method : methods) {
    const VariantMatch::Method* own = matched(method.name);
    if (own != nullptr && !own->widths.empty())
      widen_ports(method, *std::ranges::find(facts, method.name, &MethodFacts::name), *own);
    if (own != nullptr && own->why_alone.empty()) {
      method.family = base->remote().id + 1;
    } else {
      method.why_not_mixed =
          own != nullptr ? own->why_alone : "its base has no graph to prove that";
    }
  }
  if (base->text) {
    // The base's activation is for the base's head.
    const std::vector<ServedTensor>& outputs = method("").outputs;
    if (description.text.value("task", whole.text["task"]) != whole.text["task"] ||
        (base->text->width > 0 && outputs.at(0).shape.back() != base->text->width))
      whole.text.erase("activation");
    whole.text.update(description.text);
    take_text(base->text->tokenizer, whole.text, facts, files.json);
  }
  base->has_variants = true;
}

std::shared_ptr<FileModel> VariantModel::base() const {
  std::shared_ptr<FileModel> base = base_.lock();
  if (!base) throw FileHasChanged();
  return base;
}

void VariantModel::check(const ServedMethod& method, const TensorsByName& inputs) const {
  if (const auto base = base_.lock()) base->check(method, inputs);
}

Outcome VariantModel::run(const Invocation& call) {
  const ModelRows all{this, rows_of(call.inputs)};
  Invocation own = call;
  if (own.models.empty()) own.models = {&all, 1};
  const std::shared_ptr<FileModel> program = base();
  try {
    return program->run(own);
  } catch (const Error&) {
    if (FileStamp::of(file_.path) == file_.stamp) throw;
    is_outdated_ = true;
    throw FileHasChanged();
  } catch (const FileHasChanged&) {
    is_outdated_ = true;
    throw;
  }
}

std::string VariantModel::obstacle() const {
  const auto base = base_.lock();
  const std::string why = base ? base->obstacle() : "";
  return why.empty() ? why : concat("its base ", quote(base_name), " cannot: ", why);
}

bool VariantModel::is_pinned() const {
  return pin_of_base_.withLock([](const auto& pin) { return pin != nullptr; });
}

void VariantModel::make_warm(bool pins) {
  std::shared_ptr<void> pin = base()->warm_for_variant(pins);
  bring_in_weights(pins);
  if (pins) pin_of_base_.withLock([&](auto& own) { own.swap(pin); });
}

void VariantModel::cool() {
  is_warm_ = false;
  if (pin_of_base_.withLock([](auto& own) { return std::move(own); })) HandleCore(entry()).unpin();
}

}  // namespace torchrig::detail
