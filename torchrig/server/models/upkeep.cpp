#include "torchrig/server/models/upkeep.h"

namespace torchrig::detail {
namespace {

constexpr std::chrono::milliseconds kUpkeepPeriod(250);

}  // namespace

Upkeep::Upkeep(ModelHost& host, Repository& repository, std::function<void()> each_round)
    : host_(host), repository_(repository), each_round_(std::move(each_round)) {
  for (const auto* names : {&host.options().preload, &host.options().pin}) {
    for (const std::string& name : *names) {
      if (!repository.has(name))
        fail("There is no model ", quote(name), " to preload in ",
             quote(host.options().folder.string()), ". Give its name, without an ending.");
    }
  }
  scan();
  is_preloaded_ = kept_warm_.empty();
  thread_ = std::jthread([this](const std::stop_token& stop) { look_after(stop); });
}

std::string Upkeep::why_not_ready() const {
  WorkerPool* workers = host_.worker_pool();
  if (workers != nullptr && workers->living().empty()) return "It has no worker.";
  if (!is_preloaded_) return "Its preloaded models are not warm.";
  return are_all_broken_ ? "All of its models are broken." : "";
}

void Upkeep::look_after(const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  for (int64_t round = 0; !stop.stop_requested(); ++round) {
    try {
      if (ServerClock::now() >= next_scan_) scan();
      warm_all();
      if (round % 4 == 0) log_moves();
      each_round_();
    } catch (const std::exception& error) {
      host_.log().write(LogLevel::Error, "upkeep_failed", "", reason(error));
    }
    never.wait_for(lock, stop, kUpkeepPeriod, [] { return false; });
  }
}

void Upkeep::scan() {
  const auto start = ServerClock::now();
  PassedOver passed_over;
  const std::vector<Repository::Located> all = repository_.all(&passed_over);
  // A large folder is looked at less often, so that this takes a hundredth of a core at most.
  next_scan_ = start + std::min<ServerClock::duration>(100 * (ServerClock::now() - start),
                                                       std::chrono::minutes(1));
  for (const auto& [path, why] : passed_over) {
    if (!passed_over_.contains(path))
      host_.log().write(LogLevel::Warning, "passed_over", path, "It is not served: " + why);
  }
  passed_over_ = std::move(passed_over);
  read_wishes(all);
  repository_.note_bases(all);
  are_all_broken_ = !all.empty() && !has_a_working_model(all);
}

void Upkeep::read_wishes(const std::vector<Repository::Located>& all) {
  std::map<std::string, const VersionFiles*> newest;
  for (const auto& [record, files] : all) {
    if (files && (files->json_stamp || files->config_stamp)) newest[record->name] = &*files;
  }
  std::erase_if(wishes_, [&](const auto& entry) { return !newest.contains(entry.first); });
  std::map<std::string, bool> kept;
  for (const auto& [name, files] : newest) {
    Wish& wish = wishes_[name];
    try {
      if (std::exchange(wish.identity, files->identity()) != files->identity()) {
        const Description description = files->describe();
        wish = {wish.identity, description.is_kept_warm, description.is_pinned};
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): loading it gives the reason.
    }
    if (wish.is_kept_warm) kept[name] = wish.is_pinned;
  }
  for (const std::string& name : host_.options().preload) kept.try_emplace(name, false);
  for (const std::string& name : host_.options().pin) kept[name] = true;
  for (const auto& [record, files] : all) {
    const auto before = kept_warm_.find(record->name);
    if (before == kept_warm_.end() ||
        (kept.contains(record->name) && kept[record->name] == before->second))
      continue;
    if (const auto model = record->folder_model()) model->cool();
  }
  kept_warm_ = std::move(kept);
  std::set<std::string> names;
  for (const auto& entry : kept_warm_) names.insert(entry.first);
  repository_.keep_warm(names);
}

// It loads programs only until one works.
bool Upkeep::has_a_working_model(const std::vector<Repository::Located>& all) {
  const auto works = [&](const Repository::Located& each) {
    try {
      return repository_.find(each.record->name, "").model != nullptr;
    } catch (const StatusError&) {
      return false;
    }
  };
  const auto is_loaded = [](const Repository::Located& each) {
    const ModelRecord::View view = each.record->view();
    return view.model && each.files && view.identity.starts_with(each.files->identity());
  };
  return std::ranges::any_of(all, is_loaded) || std::ranges::any_of(all, works);
}

void Upkeep::warm_all() {
  bool are_all_warm = true;
  for (const auto& [name, pins] : kept_warm_) {
    try {
      repository_.warm(name, pins, /*again=*/false);
      warming_problems_.erase(name);
    } catch (const StatusError& error) {
      const auto& options = host_.options();
      if (std::ranges::count(options.preload, name) + std::ranges::count(options.pin, name) > 0)
        are_all_warm = false;
      if (std::exchange(warming_problems_[name], error.what()) != error.what())
        host_.log().write(LogLevel::Error, "not_warm", name,
                          concat("It cannot be warmed: ", error.what()));
    }
  }
  // For good, so that no one model's trouble takes the server from the others.
  if (are_all_warm) is_preloaded_ = true;
}

// Summed over a second, since a busy pool moves thousands of models in one.
void Upkeep::log_moves() {
  decltype(logged_) logged;
  for (const std::shared_ptr<ModelRecord>& record : repository_.loaded()) {
    const std::pair key(record->name, record->version);
    const ResidencyStatistics now = logged[key] = record->residency();
    const ResidencyStatistics before = logged_[key];
    const auto tell = [&](const char* event, const char* verb, int64_t times) {
      if (times <= 0) return;
      host_.log().write(LogLevel::Info, event, record->name,
                        concat("The weights of version ", record->version, " were ", verb,
                               times > 1 ? concat(' ', times, " times") : "", '.'));
    };
    tell("load", "loaded", now.loads - before.loads);
    tell("eviction", "evicted", now.evictions - before.evictions);
  }
  logged_ = std::move(logged);
}

}  // namespace torchrig::detail
