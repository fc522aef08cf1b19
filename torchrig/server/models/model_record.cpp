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

bool ModelRecord::has_tried(const VersionFiles& files) const {
  const std::scoped_lock lock(mutex_);
  return view_.identity == files.identity() && ServerClock::now() < retry_;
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
