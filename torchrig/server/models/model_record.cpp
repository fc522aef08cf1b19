#include "torchrig/server/models/model_record.h"

namespace torchrig::detail {

ModelRecord::View ModelRecord::view() const {
  const std::scoped_lock lock(mutex_);
  const std::string obstacle = view_.model ? view_.model->obstacle() : "";
  return obstacle.empty() ? view_ : View{nullptr, obstacle + '.', view_.identity};
}

ResidencyStatistics ModelRecord::residency() const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<ServedModel> model = view_.model;
  const ResidencyStatistics earlier = earlier_;
  lock.unlock();
  ResidencyStatistics all = model ? model->residency() : ResidencyStatistics();
  all.loads += earlier.loads;
  all.evictions += earlier.evictions;
  all.workers_lost += earlier.workers_lost;
  return all;
}

bool ModelRecord::has_tried(const std::string& identity) const {
  const std::scoped_lock lock(mutex_);
  return view_.identity == identity && ServerClock::now() < retry_;
}

std::shared_ptr<FolderModel> ModelRecord::folder_model() const {
  return std::dynamic_pointer_cast<FolderModel>(view().model);
}

std::shared_ptr<const ModelRecord::Link> ModelRecord::latest_link() const {
  const std::scoped_lock lock(mutex_);
  return link_;
}

std::shared_ptr<const ModelRecord::Link> ModelRecord::link_for(const VersionFiles& files) {
  if (auto known = latest_link(); known && known->identity == files.identity()) return known;
  const auto link = std::make_shared<Link>(files.identity(), files.stamp);
  try {
    link->description = files.describe();
    if (link->description.base.empty())
      fail_on(files.json, "it names no \"base\" for ", quote(files.path.filename().string()),
              ", which has no program. Add that, or export the whole model.");
  } catch (const Error& error) {
    link->problem = error.what();
    // The next request tries again.
    if (error.kind() == Error::Kind::System) link->identity.clear();
  }
  const std::scoped_lock lock(mutex_);
  if (link_) {
    // An edit of the description changes nothing of what the tensors are for, unless it says so.
    Description& own = link->description;
    const Description& before = link_->description;
    if (!link->problem.empty()) own = before;
    if (own.base == before.base &&
        (own.base_version == before.base_version || before.base_version.empty()))
      link->noted = link_->noted;
    // Whether another file has other tensors shows when it is loaded.
    if (link_->stamp != link->stamp) link->noted = {.digest = link->noted.digest};
  }
  return link_ = link;
}

void ModelRecord::note_base(const Link& link, const NotedBase& noted) {
  const std::scoped_lock lock(mutex_);
  if (!link_ || link_->identity != link.identity || (link_->noted.digest && !noted.digest)) return;
  const auto changed = std::make_shared<Link>(*link_);
  changed->noted = noted;
  link_ = changed;
}

void ModelRecord::set(View view, ServerClock::time_point retry) {
  const ResidencyStatistics so_far = residency();
  // The old model is destroyed after the lock.
  const std::scoped_lock lock(mutex_);
  earlier_ = so_far;
  std::swap(view_, view);
  retry_ = retry;
}

}  // namespace torchrig::detail
