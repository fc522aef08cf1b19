#include "torchrig/server/statistics.h"

#include <bit>
#include <iomanip>

namespace torchrig::detail {
namespace {

Json total_json(const ModelStatistics::Total& total = {}) {
  return {{"count", total.count}, {"ns", total.ns}};
}

// The format wants UTF-8, and escapes only these three.
std::string label_text(const std::string& name) {
  std::string text;
  for (const char c : is_utf8(name) ? name : escape(name)) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text;
}

class MetricsWriter {
 public:
  explicit MetricsWriter(const std::vector<NamedStatistics>& models) : models_(models) {
    out.imbue(std::locale::classic());
    out << std::setprecision(12);
    for (const NamedStatistics& model : models)
      labels_.push_back(
          concat("model=\"", label_text(model.name), "\",version=\"", model.version, '"'));
  }

  void begin(const std::string& name, const char* type, const char* help) {
    name_ = "torchrig_" + name;
    out << "# HELP " << name_ << ' ' << help << "\n# TYPE " << name_ << ' ' << type << '\n';
  }

  /// `write` calls sample() for one model.
  void family(const std::string& name, const char* type, const char* help,
              const std::function<void(const ModelStatistics&)>& write) {
    begin(name, type, help);
    for (current_ = 0; current_ < models_.size(); ++current_) write(models_[current_].statistics);
  }

  void sample(auto value, const char* ending = "", const std::string& label = "") {
    out << name_ << ending << '{' << labels_[current_] << (label.empty() ? "" : ",") << label
        << "} " << value << '\n';
  }

  void histogram(std::span<const double> ends, std::span<const int64_t> counts, double sum) {
    int64_t so_far = 0;
    for (size_t i = 0; i < counts.size(); ++i)
      sample(so_far += counts[i], "_bucket",
             i < ends.size() ? concat("le=\"", ends[i], '"') : "le=\"+Inf\"");
    sample(sum, "_sum");
    sample(so_far, "_count");
  }

  std::ostringstream out;

 private:
  const std::vector<NamedStatistics>& models_;
  std::vector<std::string> labels_;
  std::string name_;
  size_t current_ = 0;
};

}  // namespace

void ModelStatistics::add_answer(HttpStatus status, ServerClock::duration latency) {
  using std::chrono::milliseconds;
  ++answers[status];
  ++latencies[std::ranges::lower_bound(kLatencies, std::chrono::duration<double>(latency).count()) -
              kLatencies.begin()];
  (status == kOk ? success : fail).add(latency);
  last_inference_ms =
      std::chrono::floor<milliseconds>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void ModelStatistics::add_execution(int64_t batch_rows, int64_t requests,
                                    ServerClock::duration time) {
  // Clients choose the rows, so large sizes share an entry.
  constexpr int64_t kLargestExact = 256;
  executions[batch_rows <= kLargestExact
                 ? batch_rows
                 : static_cast<int64_t>(std::bit_ceil<uint64_t>(batch_rows))]
      .add(time);
  compute.add(time, requests);
  rows += batch_rows;
}

Json statistics_json(const std::vector<NamedStatistics>& models) {
  Json all = Json::array();
  for (const auto& [name, version, statistics] : models) {
    Json batches = Json::array();
    int64_t executions = 0;
    for (const auto& [rows, total] : statistics.executions) {
      executions += total.count;
      batches.push_back({{"batch_size", rows},
                         {"compute_input", total_json({total.count})},
                         {"compute_infer", total_json(total)},
                         {"compute_output", total_json({total.count})}});
    }
    const Json stages = {{"success", total_json(statistics.success)},
                         {"fail", total_json(statistics.fail)},
                         {"queue", total_json(statistics.queue)},
                         {"compute_input", total_json({statistics.compute.count})},
                         {"compute_infer", total_json(statistics.compute)},
                         {"compute_output", total_json({statistics.compute.count})}};
    all.push_back({{"name", name},
                   {"version", version},
                   {"last_inference", statistics.last_inference_ms},
                   {"inference_count", statistics.rows},
                   {"execution_count", executions},
                   {"inference_stats", stages},
                   {"batch_stats", batches}});
  }
  return {{"model_stats", all}};
}

std::string metrics_text(const std::vector<NamedStatistics>& models, int64_t worker_restarts) {
  MetricsWriter writer(models);
  writer.family("requests_total", "counter", "Requests for inference, by their HTTP status.",
                [&](const ModelStatistics& statistics) {
                  for (const auto& [status, count] : statistics.answers)
                    writer.sample(count, "", concat("code=\"", status, '"'));
                });
  writer.family("request_seconds", "histogram", "The time from a request's arrival to its answer.",
                [&](const ModelStatistics& statistics) {
                  writer.histogram(
                      ModelStatistics::kLatencies, statistics.latencies,
                      1e-9 * static_cast<double>(statistics.success.ns + statistics.fail.ns));
                });
  writer.family(
      "batch_rows", "histogram", "The rows in a call of the model.",
      [&](const ModelStatistics& statistics) {
        constexpr std::array kEnds{1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0};
        std::array<int64_t, kEnds.size() + 1> counts{};
        for (const auto& [rows, total] : statistics.executions)
          counts[std::ranges::lower_bound(kEnds, static_cast<double>(rows)) - kEnds.begin()] +=
              total.count;
        writer.histogram(kEnds, counts, static_cast<double>(statistics.rows));
      });
  const auto plain = [&](const char* name, const char* type, const char* help, auto statistic) {
    writer.family(name, type, help,
                  [&](const ModelStatistics& statistics) { writer.sample(statistics.*statistic); });
  };
  plain("loads_total", "counter", "Times that the weights were brought in, or streamed.",
        &ModelStatistics::loads);
  plain("evictions_total", "counter", "Times that the weights gave up their memory.",
        &ModelStatistics::evictions);
  plain("restarts_total", "counter", "Workers that were lost in a call of the model.",
        &ModelStatistics::workers_lost);
  plain("resident_bytes", "gauge", "The weights that are in memory.",
        &ModelStatistics::bytes_in_use);
  plain("ready", "gauge", "0 if the model is broken or its circuit breaker is open.",
        &ModelStatistics::is_ready);
  writer.begin("worker_restarts_total", "counter", "Workers that were replaced, idle ones too.");
  writer.out << "torchrig_worker_restarts_total " << worker_restarts << '\n';
  return writer.out.str();
}

}  // namespace torchrig::detail
