#include "torchrig/pool/timeline.h"

#include <unistd.h>

#include "torchrig/io/file.h"
#include "torchrig/io/json.h"

namespace torchrig::detail {

Timeline::Timeline(const std::filesystem::path& path) {
  if (path.empty()) return;
  file_.open(path);
  const Json title = {
      {"ph", "M"}, {"name", "process_name"}, {"pid", 1}, {"args", {{"name", "torchrig"}}}};
  file_ << '[' << title << "]\n" << std::flush;
  if (!file_) fail_on(path, "cannot write the timeline: ", SystemCause(), '.');
}

void Timeline::add(const char* category, const std::string& name, Moment start) {
  if (!file_.is_open()) return;
  const Json span = {{"ph", "X"},
                     {"cat", category},
                     {"name", concat(category, ' ', escape(name))},
                     {"pid", 1},
                     {"tid", ::gettid()},
                     {"ts", 1e6 * seconds_between(origin_, start)},
                     {"dur", 1e6 * seconds_between(start, now())}};
  const std::scoped_lock lock(mutex_);
  file_.seekp(-2, std::ios::end);
  file_ << ",\n" << span << "]\n" << std::flush;
}

}  // namespace torchrig::detail
