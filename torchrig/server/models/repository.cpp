#include "torchrig/server/models/repository.h"

#include <thread>

namespace torchrig::detail {
namespace {

StatusError being_written(const std::string& name) {
  return StatusError(Status::Unavailable, "The file of ", quote(name),
                     " is being written. Try again.");
}

// peft writes its two files where they are, one after the other.
void wait_if_being_saved(const VersionFiles& files) {
  const FileStamp config = FileStamp::of(files.path.parent_path() / kAdapterConfig);
  const auto is_fresh = [](const FileStamp& stamp) {
    return stamp && std::chrono::abs(stamp.age()) < std::chrono::milliseconds(100);
  };
  if (config == files.adapter_stamps[0] && !is_fresh(config) && !is_fresh(files.stamp)) return;
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  throw FileHasChanged();
}

Catalog::Found found_in(const std::shared_ptr<ModelRecord>& record) {
  record->last_use = ServerClock::now();
  ModelRecord::View view = record->view();
  return {record, std::move(view.model), std::move(view.problem)};
}

std::string problem_in(const std::exception& error, const std::filesystem::path& folder) {
  std::string problem = reason(error);
  // Clients need not know where the folder is.
  const std::string start = escape((folder / "").string());
  for (size_t at = 0; (at = problem.find(start, at)) != std::string::npos;)
    problem.erase(at, start.size());
  return reason_for_clients(Error(problem)) +
         (kind_of(error) == Error::Kind::Capacity ? " The server's option is --capacity." : "");
}

std::string describe_methods(const ServedModel& model) {
  std::string text;
  for (const ServedMethod& method : model.methods) {
    text += concat(' ', method.name, "() ");
    if (!method.problem.empty()) {
      text += "cannot be served: " + method.problem;
    } else {
      text += method.is_batched ? concat("is batched, up to ", method.max_batch, " rows.")
                                : concat("is not batched: ", method.why_not_batched, '.');
      if (method.is_batched && !method.why_not_mixed.empty())
        text += concat(" It is not batched with other variants: ", method.why_not_mixed, '.');
    }
  }
  return text;
}

}  // namespace

std::string Repository::Located::known_problem() const {
  const ModelRecord::View view = record->view();
  return !files || view.identity.starts_with(files->identity()) ? view.problem : "";
}

Repository::Repository(ModelHost* host) : host_(host) {
  if (host != nullptr) folder_.emplace(host->options().folder);
}

void Repository::add(const std::string& name, std::shared_ptr<ServedModel> model) {
  if (!is_model_name(name))
    fail("A model cannot be named ", quote(name),
         ". Use 1 to 250 bytes, with no slash and no dot in front.");
  const std::scoped_lock lock(mutex_);
  records_[name]
      .try_emplace("1", std::make_shared<ModelRecord>(name, "1"))
      .first->second->set({std::move(model), {}, {}});
}

void Repository::remove(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (records_.erase(name) == 0) fail("The server has no model ", quote(name), '.');
}

bool Repository::has(const std::string& name) {
  if (const std::scoped_lock lock(mutex_); records_.contains(name)) return true;
  return !locate_all(name, nullptr).empty();
}

std::vector<Repository::Located> Repository::locate_all(const std::string& name,
                                                        PassedOver* passed_over) {
  std::vector<VersionFiles> versions =
      folder_ ? folder_->versions_of(name, passed_over) : std::vector<VersionFiles>();
  // What has gone is destroyed after the lock.
  decltype(records_)::mapped_type old;
  const std::scoped_lock lock(mutex_);
  auto& records = records_[name];
  std::vector<Located> found;
  if (folder_) {
    std::swap(old, records);
    for (VersionFiles& files : versions) {
      auto& record = records[files.version] = old[files.version];
      if (!record) record = std::make_shared<ModelRecord>(name, files.version);
      found.push_back({record, std::move(files)});
    }
  } else if (!records.empty()) {
    found.push_back({records.begin()->second});
  }
  if (found.empty()) records_.erase(name);
  return found;
}

std::vector<Repository::Located> Repository::locate(const std::string& name,
                                                    const std::string& version) {
  std::vector<Located> found = locate_all(name, nullptr);
  if (found.empty())
    throw StatusError(
        Status::NotFound, "There is no model ", quote(name),
        ". POST /v2/repository/index lists those that there are, and what is passed over.")
        .about("model", "model_not_found");
  const std::string newest = found[0].record->version;
  std::erase_if(found, [&](const Located& each) {
    return !version.empty() && each.record->version != version;
  });
  if (found.empty())
    throw StatusError(Status::NotFound, "The model ", quote(name), " has no version ",
                      quote(version), ". Its newest is ", newest, '.');
  return found;
}

std::vector<Repository::Located> Repository::all(PassedOver* passed_over) {
  PassedOver unwanted;
  std::set<std::string> names;
  if (folder_)
    std::ranges::move(folder_->names(passed_over != nullptr ? *passed_over : unwanted),
                      std::inserter(names, names.end()));
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& entry : records_) names.insert(entry.first);
  }
  std::vector<Located> found;
  for (const std::string& name : names)
    std::ranges::reverse_copy(locate_all(name, passed_over), std::back_inserter(found));
  return found;
}

std::vector<std::shared_ptr<ModelRecord>> Repository::loaded() const {
  std::vector<std::shared_ptr<ModelRecord>> records;
  const std::scoped_lock lock(mutex_);
  std::erase_if(loaded_variants_, [](const auto& each) { return each.expired(); });
  for (const Records* all : {&loaded_programs_, &std::as_const(loaded_variants_)}) {
    for (const auto& each : *all) {
      if (auto record = each.lock()) records.push_back(std::move(record));
    }
  }
  return records;
}

std::shared_ptr<Tally> Repository::tally_of(const std::string& name, const std::string& version) {
  return locate(name, version)[0].record;
}

void Repository::load(const Recipe& recipe, const std::function<void(FolderModel&)>& prepare) {
  ModelRecord& record = *recipe.record;
  if (record.has_tried(recipe.identity)) return;
  const ProgramFile file{recipe.files.path, recipe.files.stamp};
  file.require_unchanged();
  const ModelRecord::View before = record.view();
  std::shared_ptr<FolderModel> model;
  try {
    if (!recipe.problem.empty()) throw Error(recipe.problem);
    if (recipe.base) {
      model =
          std::make_shared<VariantModel>(*host_, record.name, recipe.files,
                                         recipe.link->description, recipe.base, recipe.link->noted);
      record.note_base(*recipe.link, {.digest = model->variant()->digest});
    } else {
      model = std::make_shared<FileModel>(*host_, record.name, recipe.files);
    }
  } catch (const FileHasChanged&) {
    throw;
  } catch (const std::exception& error) {
    file.require_unchanged();
    if (recipe.base) recipe.base->remote().file.require_unchanged();
    if (recipe.base && before.model) wait_if_being_saved(recipe.files);
    const std::string problem = problem_in(error, host_->options().folder);
    if (problem != before.problem)
      host_->log().write(LogLevel::Error, "broken", record.name,
                         concat("Version ", record.version, " cannot be served: ", problem));
    const bool may_pass = kind_of(error) == Error::Kind::System ||
                          (recipe.base && kind_of(error) == Error::Kind::Capacity);
    return record.set(
        {nullptr, problem, recipe.identity},
        may_pass ? ServerClock::now() + std::chrono::seconds(2) : ServerClock::time_point::max());
  }
  const AtExit publish([&] {
    record.last_use = ServerClock::now();
    record.set({model, {}, recipe.identity});
    const bool is_new =
        before.identity.empty() || before.identity.starts_with(recipe.files.identity());
    host_->log().write(
        LogLevel::Info, "version", record.name,
        concat("Version ", record.version, is_new ? " is loaded." : " has a new file.",
               describe_methods(*model)));
    std::unique_lock lock(mutex_);
    (recipe.base ? loaded_programs_ : loaded_variants_).erase(recipe.record);
    (recipe.base ? loaded_variants_ : loaded_programs_).insert(recipe.record);
    lock.unlock();
    if (!recipe.base) drop_unused_programs(recipe.record);
  });
  if (prepare) prepare(*model);
}

void Repository::drop_unused_programs(const std::shared_ptr<ModelRecord>& newest) {
  std::vector<std::pair<ServerClock::time_point, std::shared_ptr<ModelRecord>>> by_age;
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(loaded_programs_, [](const auto& each) { return each.expired(); });
    if (loaded_programs_.size() <= host_->options().max_programs) return;
    for (const auto& each : loaded_programs_) {
      if (auto record = each.lock()) by_age.emplace_back(record->last_use, std::move(record));
    }
  }
  std::ranges::sort(by_age);
  for (const auto& [last_use, record] : by_age) {
    if (record == newest) continue;
    const std::unique_lock loading(record->loading, std::try_to_lock);
    const auto model = record->folder_model();
    // What a model has written, and its circuit breaker, would be lost with it.
    if (!loading || !record->view().problem.empty() ||
        (model && (model->shares_state || model->is_pinned())))
      continue;
    if (const std::scoped_lock lock(mutex_);
        kept_warm_.contains(record->name) && model && model->is_warm())
      continue;
    record->set({});
    host_->log().write(LogLevel::Info, "dropped", record->name,
                       concat("The program of version ", record->version,
                              " is dropped for that of another model."));
    const std::scoped_lock lock(mutex_);
    loaded_programs_.erase(record);
    return;
  }
}

std::optional<Catalog::Found> Repository::find_warm(const std::string& name,
                                                    const std::string& version) {
  const std::scoped_lock lock(mutex_);
  const auto found = kept_warm_.find(name);
  if (found == kept_warm_.end() || !found->second.model) return std::nullopt;
  const auto& model = dynamic_cast<const FolderModel&>(*found->second.model);
  const bool serves = model.is_warm() && !model.is_outdated() && model.obstacle().empty() &&
                      (version.empty() || version == found->second.tally->version);
  return serves ? std::optional(found->second) : std::nullopt;
}

Catalog::Found Repository::find(const std::string& name, const std::string& version) {
  return find_in_folder(name, version, /*as_base=*/false);
}

Catalog::Found Repository::find_in_folder(const std::string& name, const std::string& version,
                                          bool as_base) {
  if (std::optional<Found> warm = find_warm(name, version)) return std::move(*warm);
  for (int attempt = 0; attempt < 20; ++attempt) {
    try {
      std::optional<Found> newest;
      bool has_variant = false;
      for (const Located& located : locate(name, version)) {
        if (!located.files) return found_in(located.record);
        if (as_base && located.files->is_variant) return {located.record, nullptr, {}};
        // An earlier version that is a whole model may be the refused variant's bare base.
        if (has_variant && !located.is_variant()) continue;
        has_variant = located.is_variant();
        const Recipe recipe = recipe_for(located, *located.files);
        ModelRecord::View view = located.record->view();
        if (!view.model || view.identity != recipe.identity) {
          const std::scoped_lock loading(located.record->loading);
          load(recipe, nullptr);
          view = located.record->view();
        }
        located.record->last_use = ServerClock::now();
        Found found{located.record, std::move(view.model), std::move(view.problem)};
        if (found.model) return found;
        if (!newest) newest = std::move(found);
      }
      if (newest) return *newest;
    } catch (const FileHasChanged&) {
      continue;
    }
  }
  throw being_written(name);
}

void Repository::warm(const std::string& name, bool pins, bool again) try {
  if (host_ == nullptr) return static_cast<void>(locate(name, ""));
  const std::optional<Found> before = find_warm(name, "");
  const auto earlier = before ? std::dynamic_pointer_cast<FolderModel>(before->model) : nullptr;
  if (earlier && locate_all(name, nullptr).empty()) earlier->cool();
  const std::vector<Located> versions = locate(name, "");
  const auto cool_all_but = [&](const FolderModel& chosen) {
    if (earlier && earlier.get() != &chosen) earlier->cool();
    for (const Located& located : versions) {
      if (const auto other = located.record->folder_model(); other && other.get() != &chosen)
        other->cool();
    }
  };
  const auto prepare = [&](FolderModel& model) {
    try {
      model.warm(pins);
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::Capacity) throw;
      // There is no room to pin both versions.
      cool_all_but(model);
      model.warm(pins);
    }
  };
  for (const Located& located : versions) {
    if (!located.files) continue;
    if (versions[0].is_variant() && !located.is_variant()) continue;
    const Recipe recipe = recipe_for(located, *located.files);
    const std::scoped_lock loading(located.record->loading);
    load(recipe, prepare);
    const auto model = located.record->folder_model();
    if (!model) continue;
    if (again || !model->is_warm() || (pins && !model->is_pinned())) prepare(*model);
    // The one before is destroyed after the lock.
    Found successor{located.record, model, {}};
    if (const std::scoped_lock lock(mutex_); kept_warm_.contains(name))
      std::swap(kept_warm_[name], successor);
    return cool_all_but(*model);
  }
  found_in(versions[0].record).ready();
} catch (const StatusError&) {
  throw;
} catch (const FileHasChanged&) {
  throw being_written(name);
} catch (const std::exception& error) {
  throw StatusError(Status::Unavailable, problem_in(error, host_->options().folder));
}

void Repository::keep_warm(const std::set<std::string>& names) {
  // Those that go are destroyed after the lock.
  std::map<std::string, Found> old;
  const std::scoped_lock lock(mutex_);
  std::swap(old, kept_warm_);
  for (const std::string& name : names) kept_warm_[name] = old[name];
}

void Repository::evict(const std::string& name) {
  for (const Located& located : locate(name, "")) {
    const std::scoped_lock loading(located.record->loading);
    const auto model = located.record->folder_model();
    if (!model || model->is_pinned()) continue;
    model->evict();
    if (const std::scoped_lock lock(mutex_); !kept_warm_.contains(name)) model->cool();
  }
}

}  // namespace torchrig::detail
