// Prometheus's text format.

#include <iomanip>

#include "torchrig/server/http/report.h"

namespace torchrig::detail {
namespace {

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
  explicit MetricsWriter(const std::vector<VersionReport>& models) : models_(models) {
    out.imbue(std::locale::classic());
    out << std::setprecision(12);
    for (const VersionReport& model : models)
      labels_.push_back(
          concat("model=\"", label_text(model.name), "\",version=\"", model.version, '"'));
  }

  void begin(const std::string& name, const char* type, const char* help) {
    name_ = "torchrig_" + name;
    out << "# HELP " << name_ << ' ' << help << "\n# TYPE " << name_ << ' ' << type << '\n';
  }

  /// `write` calls sample() for one model.
  void family(const std::string& name, const char* type, const char* help,
              const std::function<void(const VersionReport&)>& write) {
    begin(name, type, help);
    for (current_ = 0; current_ < models_.size(); ++current_) write(models_[current_]);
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
  const std::vector<VersionReport>& models_;
  std::vector<std::string> labels_;
  std::string name_;
  size_t current_ = 0;
};

void write_requests(MetricsWriter& writer) {
  writer.family("requests_total", "counter", "Requests for inference, by their HTTP status.",
                [&](const VersionReport& model) {
                  for (const auto& [status, count] : model.requests.answers)
                    writer.sample(count, "", concat("code=\"", http_status(status), '"'));
                });
  writer.family("mixed_requests_total", "counter",
                "Requests that ran in one call with those for other variants, or for their base.",
                [&](const VersionReport& model) {
                  if (model.requests.mixed > 0) writer.sample(model.requests.mixed);
                });
  writer.family("tokens_total", "counter", "The tokens of the texts that were answered.",
                [&](const VersionReport& model) {
                  if (model.requests.tokens > 0) writer.sample(model.requests.tokens);
                });
  writer.family("request_seconds", "histogram", "The time from a request's arrival to its answer.",
                [&](const VersionReport& model) {
                  const RequestStatistics& all = model.requests;
                  if (!all.answers.empty())
                    writer.histogram(RequestStatistics::kLatencies, all.latencies,
                                     1e-9 * static_cast<double>(all.success.ns + all.fail.ns));
                });
  writer.family(
      "batch_rows", "histogram", "The rows in a call of the model.",
      [&](const VersionReport& model) {
        constexpr std::array kEnds{1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0};
        std::array<int64_t, kEnds.size() + 1> counts{};
        for (const auto& [rows, stages] : model.requests.executions)
          counts[std::ranges::lower_bound(kEnds, static_cast<double>(rows)) - kEnds.begin()] +=
              stages[0].count;
        if (!model.requests.executions.empty())
          writer.histogram(kEnds, counts, static_cast<double>(model.requests.rows));
      });
}

void write_residency(MetricsWriter& writer) {
  const auto plain = [&](const char* name, const char* type, const char* help, auto statistic) {
    writer.family(name, type, help,
                  [&](const VersionReport& model) { writer.sample(model.residency.*statistic); });
  };
  plain("loads_total", "counter", "Times that the weights were brought in, or streamed.",
        &ResidencyStatistics::loads);
  plain("evictions_total", "counter", "Times that the weights gave up their memory.",
        &ResidencyStatistics::evictions);
  plain("restarts_total", "counter", "Workers that were lost in a call of the model.",
        &ResidencyStatistics::workers_lost);
  plain("resident_bytes", "gauge", "The weights that are in memory.",
        &ResidencyStatistics::bytes_in_use);
  writer.family("ready", "gauge", "0 if the model is broken or its circuit breaker is open.",
                [&](const VersionReport& model) { writer.sample(model.problem.empty()); });
}

}  // namespace

std::string metrics_text(const ServerReport& report) {
  MetricsWriter writer(report.versions);
  write_requests(writer);
  write_residency(writer);
  const auto by_name = [&](const char* name, const char* help, const auto& figure) {
    writer.begin(name, "gauge", help);
    for (const auto& [model, load] : report.loads)
      writer.out << "torchrig_" << name << "{model=\"" << label_text(model) << "\"} "
                 << figure(load) << '\n';
  };
  using Load = Scheduler::Load;
  by_name("queued_requests", "Requests that are waiting.",
          [](const Load& load) { return load.waiting; });
  by_name("sequences", "Sequences that are live.",
          [](const Load& load) { return load.sequences.live; });
  by_name("state_bytes", "The states of sequences.",
          [](const Load& load) { return load.sequences.bytes; });
  writer.begin("worker_restarts_total", "counter", "Workers that were replaced, idle ones too.");
  writer.out << "torchrig_worker_restarts_total " << report.worker_restarts << '\n';
  return writer.out.str();
}

}  // namespace torchrig::detail
