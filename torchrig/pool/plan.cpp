#include "torchrig/pool/plan.h"

#include <optional>

#include "torchrig/io/file.h"
#include "torchrig/io/json.h"

namespace torchrig {
namespace {

constexpr const char* kPlanFormat = "torchrig.plan";
constexpr int kPlanVersion = 1;

// A plan ends by `deadline` if each group arrives by the deadline less all compute from its start
// on. Making each group as long as that allows is never worse for the later ones: they start
// further on, with less compute left and no more overhead behind them.
std::optional<std::vector<size_t>> starts_within(const std::vector<detail::StageCost>& stages,
                                                 double overhead, double deadline) {
  double compute_left = 0;
  for (const auto& stage : stages) compute_left += stage.compute;
  std::vector<size_t> starts;
  double arrival = 0;
  for (size_t next = 0; next < stages.size();) {
    starts.push_back(next);
    arrival += overhead;
    const double latest = deadline - compute_left;
    for (; next < stages.size() && arrival + stages[next].transfer <= latest; ++next) {
      arrival += stages[next].transfer;
      compute_left -= stages[next].compute;
    }
    if (next == starts.back()) return std::nullopt;
  }
  return starts;
}

}  // namespace

void LoadPlan::save(const std::filesystem::path& path) const {
  detail::write_json({{"format", kPlanFormat}, {"version", kPlanVersion}, {"groups", groups}},
                     path);
}

LoadPlan LoadPlan::load(const std::filesystem::path& path) {
  const detail::Json json = detail::read_edited_json(detail::InputFile(path));
  try {
    if (json.at("format") == kPlanFormat) {
      if (json.at("version") == kPlanVersion) return {json.at("groups").get<decltype(groups)>()};
      detail::fail_as_newer(path, "plan");
    }
  } catch (const detail::Json::exception& error) {
    detail::fail_on(path, "not a plan from LoadPlan::save(): ", detail::escape(error.what()), '.');
  }
  detail::fail_on(path, "not a plan from LoadPlan::save().");
}

double detail::finish_time(const std::vector<StageCost>& stages, const std::vector<size_t>& starts,
                           double overhead) {
  double arrival = 0;
  double finish = 0;
  for (size_t g = 0; g < starts.size(); ++g) {
    double compute = 0;
    arrival += overhead;
    for (size_t i = starts[g]; i < (g + 1 < starts.size() ? starts[g + 1] : stages.size()); ++i) {
      arrival += stages[i].transfer;
      compute += stages[i].compute;
    }
    finish = std::max(finish, arrival) + compute;
  }
  return finish;
}

std::vector<size_t> detail::best_group_starts(const std::vector<StageCost>& stages,
                                              double overhead) {
  if (stages.empty()) return {};
  std::vector<size_t> best{0};
  double low = 0;
  double high = finish_time(stages, best, overhead);
  while (high - low > high * 1e-10) {
    const double middle = (low + high) / 2;
    auto starts = starts_within(stages, overhead, middle);
    (starts ? high : low) = middle;
    if (starts) best = std::move(*starts);
  }
  return best;
}

}  // namespace torchrig
