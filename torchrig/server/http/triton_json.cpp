// The answers of the protocol and of Triton's extensions that describe models.

#include "torchrig/server/http/report.h"

namespace torchrig::detail {
namespace {

Json total_json(const RequestStatistics::Total& total = {}) {
  return {{"count", total.count}, {"ns", total.ns}};
}

Json stages_json(const RequestStatistics::Stages& stages) {
  return {{"compute_input", total_json(stages[0])},
          {"compute_infer", total_json(stages[1])},
          {"compute_output", total_json(stages[2])}};
}

Json tensors_json(const std::vector<ServedTensor>& tensors) {
  Json all = Json::array();
  for (const auto& [name, dtype, shape] : tensors)
    all.push_back({{"name", name}, {"datatype", datatype_name(dtype)}, {"shape", shape}});
  return all;
}

// With a max_batch_size, Triton leaves the first size out. It allows no empty dims.
Json config_of_tensor(const ServedTensor& tensor, bool has_batch) {
  const ServedShape dims(tensor.shape.begin() + (has_batch && !tensor.shape.empty() ? 1 : 0),
                         tensor.shape.end());
  Json config{{"name", tensor.name},
              {"data_type", concat("TYPE_", datatype_name(tensor.dtype))},
              {"dims", dims}};
  if (dims.empty() && !has_batch)
    config.update({{"dims", {1}}, {"reshape", {{"shape", Json::array()}}}});
  return config;
}

}  // namespace

VersionReport::VersionReport(const Repository::Located& located)
    : name(located.record->name),
      version(located.record->version),
      problem(located.known_problem()),
      requests(located.record->requests()),
      residency(located.record->residency()) {}

Json statistics_json(const ServerReport& report) {
  using std::chrono::milliseconds;
  Json all = Json::array();
  for (const auto& [name, version, problem, requests, residency] : report.versions) {
    Json batches = Json::array();
    int64_t executions = 0;
    for (const auto& [rows, stages] : requests.executions) {
      executions += stages[0].count;
      batches.emplace_back(stages_json(stages))["batch_size"] = rows;
    }
    Json stages = stages_json(requests.compute);
    stages.update({{"success", total_json(requests.success)},
                   {"fail", total_json(requests.fail)},
                   {"queue", total_json(requests.queue)},
                   {"cache_hit", total_json()},
                   {"cache_miss", total_json()}});
    const auto last =
        std::chrono::system_clock::now() - (ServerClock::now() - requests.last_answer);
    const Json memory{{"type", report.device.is_cpu() ? "CPU" : "GPU"},
                      {"id", std::max<int>(report.device.index(), 0)},
                      {"byte_size", residency.bytes_in_use}};
    all.push_back({{"name", name},
                   {"version", version},
                   {"last_inference",
                    requests.answers.empty() ? 0 : last.time_since_epoch() / milliseconds(1)},
                   {"inference_count", requests.rows},
                   {"execution_count", executions},
                   {"inference_stats", stages},
                   {"response_stats", Json::object()},
                   {"batch_stats", batches},
                   {"memory_usage", Json::array({memory})}});
  }
  return {{"model_stats", all}};
}

Json index_json(const ServerReport& report, bool only_ready) {
  Json all = Json::array();
  for (const VersionReport& each : report.versions) {
    if (only_ready && !each.problem.empty()) continue;
    all.push_back({{"name", each.name},
                   {"version", each.version},
                   {"state", "READY"},
                   {"resident", each.residency.is_resident}});
    if (!each.problem.empty())
      all.back().update({{"state", "UNAVAILABLE"}, {"reason", each.problem}});
  }
  for (const auto& [path, why] : report.passed_over) {
    if (!only_ready) all.push_back({{"name", path}, {"state", "UNAVAILABLE"}, {"reason", why}});
  }
  return all;
}

Json metadata_json(const std::string& name, const ServedModel& model, const ServedMethod& method) {
  Json methods = Json::array();
  for (const ServedMethod& each : model.methods) methods.push_back(each.name);
  Json all{{"name", name},
           {"platform", model.platform},
           {"inputs", tensors_json(method.binding.client_inputs())},
           {"outputs", tensors_json(method.outputs)}};
  if (methods.size() > 1) all["methods"] = methods;
  return all;
}

Json config_json(const std::string& name, const ServedModel& model, const ServedMethod& method) {
  const int64_t stated = method.binding.max_batch_size;
  const int64_t max_batch_size = stated > 0 ? stated : method.is_batched ? method.max_batch : 0;
  Json config{{"name", name},
              {"platform", model.platform},
              {"max_batch_size", max_batch_size},
              {"input", Json::array()},
              {"output", Json::array()}};
  for (const InputPort& port : method.binding.inputs) {
    if (port.source != InputPort::Source::Client) continue;
    config["input"].push_back(config_of_tensor(port.served, max_batch_size > 0));
    if (port.is_optional) config["input"].back()["optional"] = true;
  }
  for (const ServedTensor& output : method.outputs)
    config["output"].push_back(config_of_tensor(output, max_batch_size > 0));
  if (model.needs_sequence(method)) {
    config["sequence_batching"] = {{"max_sequence_idle_microseconds",
                                    model.sequence_idle_time / std::chrono::microseconds(1)}};
  } else if (method.is_batched) {
    config["dynamic_batching"] = Json::object();
  }
  return config;
}

}  // namespace torchrig::detail
