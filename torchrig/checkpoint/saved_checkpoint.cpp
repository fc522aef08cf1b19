#include "torchrig/checkpoint/saved_checkpoint.h"

#include "torchrig/checkpoint/value_codec.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

// Null if there is none.
const Json& member(const Json& object, std::string_view key) {
  static const Json none;
  return object.contains(key) ? object[key] : none;
}

}  // namespace

SavedCheckpoint::SavedCheckpoint(std::filesystem::path path, int rank)
    : path_(std::move(path)),
      manifest_(Manifest::read(path_)),
      common_(read_json(InputFile(path_ / concat(kCommonStem, ".json")))),
      common_tensors_(load_tensors(path_of_set(path_, kCommonStem))),
      shards_(path_) {
  if (manifest_.version == 1) manifest_.ranks = static_cast<int>(common_.at("ranks").size());
  is_new_rank_ = rank >= manifest_.ranks;
  if (is_new_rank_) rank = 0;
  if (manifest_.version > 1) {
    own_ = read_json(InputFile(path_ / (stem_of_rank(rank) + ".json")));
    own_tensors_ = &shards_.tensors_of(rank);
  } else {
    read_version_1(rank);
  }
  for (const auto& value : member(own_, "values").items()) manifest_.values.insert(value.key());
}

// Version 1 has all ranks in its common files, and names parts by their kinds alone.
void SavedCheckpoint::read_version_1(int rank) {
  own_ = std::move(common_["ranks"].at(rank));
  own_["parts"] = std::move(own_.at("loaders"));
  for (const auto& part : common_.at("parts").items())
    manifest_.kinds[part.key()] = part.key().substr(0, part.key().find_first_of("0123456789"));
}

c10::IValue SavedCheckpoint::own_or_common(const char* key, const std::string& name) {
  const Json& own = member(member(own_, key), name);
  return own.is_null() ? decode_value(member(member(common_, key), name), common_tensors_, &shards_)
                       : decode_value(own, *own_tensors_);
}

void SavedCheckpoint::drop_own(const std::string& name) {
  for (const char* key : {"parts", "tensors"}) {
    if (member(own_, key).is_object()) own_[key].erase(name);
  }
}

c10::IValue SavedCheckpoint::part(const std::string& name) {
  return own_or_common("parts", name);
}

const Json& SavedCheckpoint::groups(const std::string& part) const {
  return member(member(common_, "groups"), part);
}

at::Tensor SavedCheckpoint::tensor_apart(const std::string& name) {
  const c10::IValue saved = own_or_common("tensors", name);
  return saved.isTensor() ? saved.toTensor() : at::Tensor();
}

std::optional<c10::IValue> SavedCheckpoint::value(const std::string& name) const {
  if (!own_.at("values").contains(name)) return std::nullopt;
  return decode_value(own_["values"][name], *own_tensors_);
}

const Json& SavedCheckpoint::bindings(const std::string& name) const {
  return member(member(own_, "bindings"), name);
}

std::optional<double> SavedCheckpoint::decay(const std::string& part) const {
  const Json& decay = member(member(own_, "decays"), part);
  return decay.is_number() ? std::optional(decay.get<double>()) : std::nullopt;
}

c10::IValue SavedCheckpoint::generators() const {
  return is_new_rank_ ? c10::IValue() : decode_value(own_.at("random"), *own_tensors_);
}

}  // namespace torchrig::detail
