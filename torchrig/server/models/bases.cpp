// The part of Repository that finds the bases of variants.

#include <algorithm>

#include "torchrig/server/models/repository.h"

namespace torchrig::detail {

std::shared_ptr<FileModel> Repository::find_base(const Description& variant) {
  const std::string base = "its base " + quote(variant.base);
  if (!is_model_name(variant.base))
    fail(base, " is no model's name. Name one in the server's folder, with no slash.");
  const std::vector<Located> versions = locate_all(variant.base, nullptr);
  if (versions.empty())
    fail(base, " is not in the server's folder. Add it, or mend \"base\" in the model.json.");
  if (versions.size() > 1 && variant.base_version.empty() && !variant.follows_base)
    fail(base,
         " has several versions. Name the one that it was trained on, as \"base_version\" in its "
         "model.json.");
  if (!variant.base_version.empty() && std::ranges::none_of(versions, [&](const Located& each) {
        return each.record->version == variant.base_version;
      }))
    fail(base, " has no version ", quote(variant.base_version),
         ". Add that, or mend \"base_version\" in the model.json.");
  const Found found = find_in_folder(variant.base, variant.base_version, /*as_base=*/true);
  if (!found.problem.empty()) fail(base, " cannot be served: ", found.problem);
  auto program = std::dynamic_pointer_cast<FileModel>(found.model);
  if (!program) fail(base, " is itself a variant. Name a whole model.");
  return program;
}

Repository::Recipe Repository::recipe_for(const Located& located, const VersionFiles& files) {
  Recipe recipe{located.record, files, files.identity()};
  if (!files.is_variant) return recipe;
  recipe.link = located.record->link_for(files);
  recipe.problem = recipe.link->problem;
  try {
    if (recipe.problem.empty()) recipe.base = find_base(recipe.link->description);
  } catch (const Error& error) {
    recipe.problem = error.what();
  }
  recipe.identity += recipe.base ? std::to_string(recipe.base->remote().id) : recipe.problem;
  return recipe;
}

std::string Repository::base_of(const std::string& name, const std::string& version) try {
  std::vector<std::shared_ptr<ModelRecord>> known;
  if (const std::scoped_lock lock(mutex_); records_.contains(name)) {
    for (const auto& [own_version, record] : records_[name]) {
      if (version.empty() || version == own_version) known.push_back(record);
    }
  }
  if (known.size() == 1) {
    if (const auto link = known[0]->latest_link()) return link->description.base;
    if (known[0]->view().model) return {};
  }
  const Located newest = locate(name, version)[0];
  return newest.files && newest.files->is_variant
             ? newest.record->link_for(*newest.files)->description.base
             : "";
} catch (const StatusError&) {
  return {};
}

void Repository::note_bases(const std::vector<Located>& all) {
  std::multimap<std::string, const Located*> programs;
  for (const Located& each : all) {
    if (each.files && !each.files->is_variant) programs.emplace(each.record->name, &each);
  }
  for (const auto& [record, files] : all) {
    const auto link = files && files->is_variant ? record->link_for(*files) : nullptr;
    if (!link || !link->problem.empty() || link->noted.digest || link->noted.whole_digest) continue;
    const Description& variant = link->description;
    for (auto [next, end] = programs.equal_range(variant.base); next != end; ++next) {
      const auto& [base_record, base_files] = *next->second;
      const auto base = std::dynamic_pointer_cast<FileModel>(base_record->folder_model());
      const bool is_named = variant.base_version.empty()
                                ? programs.count(variant.base) == 1
                                : variant.base_version == base_record->version;
      if (!is_named || !base_files) continue;
      const FileStamp& stamp = base_files->stamp;
      const bool is_loaded = base && base->remote().entry && base->remote().file.stamp == stamp;
      // A file that has only just changed may be half written.
      if (link->noted.stamp ? link->noted.stamp != stamp || !is_loaded
                            : !is_loaded && stamp.age() < std::chrono::seconds(1))
        continue;
      if (is_loaded) base->has_variants = true;
      record->note_base(
          *link, {stamp, is_loaded && base->residency().is_resident ? std::optional(base->digest())
                                                                    : std::nullopt});
    }
  }
}

}  // namespace torchrig::detail
