#include "torchrig/server/statistics.h"

#include <bit>
#include <iomanip>

namespace torchrig::detail {
namespace {

Json total_json(const Figures::Total& total = {}) {
  return {{"count", total.count}, {"ns", total.ns}};
}

// The format wants UTF-8, and escapes only these three.
std::string label_text(const std::string& name) {
  std::string text;
  for (const char c : Json::parse(json_text(name)).get<std::string>()) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text;
}

class MetricsWriter {
 public:
  explicit MetricsWriter(const std::vector<NamedFigures>& models) : models_(models) {
    out.imbue(std::locale::classic());
    out << std::setprecision(12);
    for (const NamedFigures& model : models)
      labels_.push_back(
          concat("model=\"", label_text(model.name), "\",version=\"", model.version, '"'));
  }

  void begin(const std::string& name, const char* type, const char* help) {
    name_ = "torchrig_" + name;
    out << "# HELP " << name_ << ' ' << help << "\n# TYPE " << name_ << ' ' << type << '\n';
  }

  /// `write` calls sample() for one model.
  void family(const std::string& name, const char* type, const char* help,
              const std::function<void(const Figures&)>& write) {
    begin(name, type, help);
    for (current_ = 0; current_ < models_.size(); ++current_) write(models_[current_].figures);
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
  const std::vector<NamedFigures>& models_;
  std::vector<std::string> labels_;
  std::string name_;
  size_t current_ = 0;
};

}  // namespace

void Figures::add_answer(HttpStatus status, ServerClock::duration latency) {
  using std::chrono::milliseconds;
  ++answers[status];
  ++latencies[std::ranges::lower_bound(kLatencies, std::chrono::duration<double>(latency).count()) -
              kLatencies.begin()];
  (status == kOk ? success : fail).add(latency);
  last_inference_ms =
      std::chrono::floor<milliseconds>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void Figures::add_execution(int64_t batch_rows, int64_t requests, ServerClock::duration time) {
  // Clients choose the rows, so large sizes share an entry.
  constexpr int64_t kLargestExact = 256;
  executions[batch_rows <= kLargestExact
                 ? batch_rows
                 : static_cast<int64_t>(std::bit_ceil<uint64_t>(batch_rows))]
      .add(time);
  compute.add(time, requests);
  rows += batch_rows;
}

Json statistics_json(const std::vector<NamedFigures>& models) {
  Json all = Json::array();
  for (const auto& [name, version, figures] : models) {
    Json batches = Json::array();
    int64_t executions = 0;
    for (const auto& [rows, total] : figures.executions) {
      executions += total.count;
      batches.push_back({{"batch_size", rows},
                         {"compute_input", total_json({total.count})},
                         {"compute_infer", total_json(total)},
                         {"compute_output", total_json({total.count})}});
    }
    const Json stages = {{"success", total_json(figures.success)},
                         {"fail", total_json(figures.fail)},
                         {"queue", total_json(figures.queue)},
                         {"compute_input", total_json({figures.compute.count})},
                         {"compute_infer", total_json(figures.compute)},
                         {"compute_output", total_json({figures.compute.count})}};
    all.push_back({{"name", name},
                   {"version", version},
                   {"last_inference", figures.last_inference_ms},
                   {"inference_count", figures.rows},
                   {"execution_count", executions},
                   {"inference_stats", stages},
                   {"batch_stats", batches}});
  }
  return {{"model_stats", all}};
}

std::string metrics_text(const std::vector<NamedFigures>& models, int64_t worker_restarts) {
  MetricsWriter writer(models);
  writer.family("requests_total", "counter", "Requests for inference, by their HTTP status.",
                [&](const Figures& figures) {
                  for (const auto& [status, count] : figures.answers)
                    writer.sample(count, "", concat("code=\"", status, '"'));
                });
  writer.family("request_seconds", "histogram", "The time from a request's arrival to its answer.",
                [&](const Figures& figures) {
                  writer.histogram(
                      Figures::kLatencies, figures.latencies,
                      1e-9 * static_cast<double>(figures.success.ns + figures.fail.ns));
                });
  writer.family(
      "batch_rows", "histogram", "The rows in a call of the model.", [&](const Figures& figures) {
        constexpr std::array kEnds{1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0};
        std::array<int64_t, kEnds.size() + 1> counts{};
        for (const auto& [rows, total] : figures.executions)
          counts[std::ranges::lower_bound(kEnds, static_cast<double>(rows)) - kEnds.begin()] +=
              total.count;
        writer.histogram(kEnds, counts, static_cast<double>(figures.rows));
      });
  const auto plain = [&](const char* name, const char* type, const char* help, auto figure) {
    writer.family(name, type, help,
                  [&](const Figures& figures) { writer.sample(figures.*figure); });
  };
  plain("loads_total", "counter", "Times that the weights were brought in, or streamed.",
        &Figures::loads);
  plain("evictions_total", "counter", "Times that the weights gave up their memory.",
        &Figures::evictions);
  plain("restarts_total", "counter", "Workers that were lost in a call of the model.",
        &Figures::workers_lost);
  plain("resident_bytes", "gauge", "The weights that are in memory.", &Figures::bytes_in_use);
  plain("ready", "gauge", "0 if the model is broken or set aside.", &Figures::is_ready);
  writer.begin("worker_restarts_total", "counter", "Workers that were replaced, idle ones too.");
  writer.out << "torchrig_worker_restarts_total " << worker_restarts << '\n';
  return writer.out.str();
}

}  // namespace torchrig::detail
