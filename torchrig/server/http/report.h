#pragma once

#include "torchrig/io/json.h"
#include "torchrig/server/http/connections.h"
#include "torchrig/server/models/repository.h"
#include "torchrig/server/scheduling/scheduler.h"

// What the server says of itself, in each of its forms.
namespace torchrig::detail {

/// One version of a model at one moment. Making it loads nothing.
struct VersionReport {
  explicit VersionReport(const Repository::Located& located);

  std::string name;
  std::string version;
  /// Empty unless it is known that it cannot be served.
  std::string problem;
  RequestStatistics requests;
  ResidencyStatistics residency;
};

struct ServerReport {
  std::vector<VersionReport> versions;
  PassedOver passed_over = {};
  std::map<std::string, Scheduler::Load> loads = {};
  int64_t worker_restarts = 0;
  at::Device device = at::kCPU;
  int64_t capacity_bytes = 0;
};

/// Triton's statistics, and its index of the repository.
Json statistics_json(const ServerReport& report);
Json index_json(const ServerReport& report, bool only_ready);

/// Prometheus's text format.
std::string metrics_text(const ServerReport& report);

/// Loads the programs of the first few models, for their signatures. `url` is the server's own.
HttpReply status_page(const ServerReport& report, Repository& repository, const std::string& url,
                      bool has_token);

/// A method's signature as the protocol's metadata, and as Triton's configuration.
Json metadata_json(const std::string& name, const ServedModel& model, const ServedMethod& method);
Json config_json(const std::string& name, const ServedModel& model, const ServedMethod& method);

/// A shell command that calls the method with ones. Empty if it would be long, or the types are
/// unknown.
std::string curl_command(const std::string& url, const std::string& name, const ServedModel& model,
                         const ServedMethod& method, bool has_token);

}  // namespace torchrig::detail
