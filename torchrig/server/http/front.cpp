#include "torchrig/server/http/front.h"

#include "torchrig/server/http/compression.h"
#include "torchrig/server/http/inference_bodies.h"
#include "torchrig/server/http/text_bodies.h"
#include "torchrig/server/scheduling/runner.h"

namespace torchrig::detail {
namespace {

void answer_errors(HttpCall& call, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception&) {
    call.answer(reply_or_error([]() -> HttpReply { throw; }));
  }
}

CallResponder::Protocol infer_protocol(std::string name, AnswerForm given) {
  const auto form = std::make_shared<const AnswerForm>(std::move(given));
  return {[form](const TensorsByName& outputs) { return most_reply_bytes(*form, outputs); },
          [form, name = std::move(name)](const std::string& version, const TensorsByName& outputs) {
            return encode_reply(*form, name, version, outputs);
          }};
}

CallResponder::Protocol text_protocol(const std::shared_ptr<const TextBody>& body) {
  return {[body](const TensorsByName& outputs) {
            return most_text_reply_bytes(*body, outputs.at(0).second);
          },
          [body](const std::string& /*version*/, const TensorsByName& outputs) {
            return encode_text_reply(*body, outputs.at(0).second);
          }};
}

HttpReply health_reply(const std::string& why_not_live, const std::string& why_not_ready,
                       bool asks_if_ready) {
  const std::string& why = !why_not_live.empty() ? why_not_live : why_not_ready;
  Json body{{"live", why_not_live.empty()}, {"ready", why.empty()}};
  const bool fails = asks_if_ready ? !why.empty() : !why_not_live.empty();
  if (fails) body["error"] = why;
  return {fails ? 503 : 200, json_text(body)};
}

Json small_json(const HttpCall& call, const char* example) {
  const Json asked = call.body.size() < 1000
                         ? Json::parse(call.body.empty() ? "{}" : call.body, nullptr, false)
                         : Json();
  if (!asked.is_object()) bad_request("The body must be empty, or such as ", example, '.');
  return asked;
}

// The header goes into a shell command, so it must be no more than a name and a port.
std::string url_for(const HttpCall& call) {
  const bool is_plain = !call.host.empty() && std::ranges::all_of(call.host, [](unsigned char c) {
    return c < 0x80 &&
           (std::isalnum(c) != 0 ||
            std::string_view(".-:[]").find(static_cast<char>(c)) != std::string_view::npos);
  });
  return "http://" + (is_plain ? call.host : "localhost");
}

}  // namespace

void Front::handle(const std::shared_ptr<HttpCall>& call) {
  using enum Route::Kind;
  answer_errors(*call, [&] {
    Route route = Route::of(call->path);
    if (!route.takes(call->is_post))
      return call->answer(
          error_reply(405, concat(quote(call->path), " takes ", call->is_post ? "GET." : "POST.")));
    if (route.kind == Live || route.kind == Ready)
      return call->answer(
          health_reply(health_.why_not_live(), health_.why_not_ready(), route.kind == Ready));
    if (route.kind == Infer || route.is_for_text()) return decode(std::move(route), call);
    // Each kind of request has one helper at a time, so none can take them all.
    static constexpr std::array<char, 16> kOwners{};
    helpers_.run(&kOwners[static_cast<size_t>(route.kind)], false,
                 [this, route, call] { answer_late(route, call); });
  });
}

// A small request follows a large one for its model to the decoder, so that steps keep their order.
void Front::decode(Route route, const std::shared_ptr<HttpCall>& call) {
  const std::string name = route.model.substr(0, route.model.find(':'));
  const bool is_quick = !call->is_compressed && std::ssize(call->body) <= kQuickBody;
  if (is_quick && route.is_for_text()) return answer(std::move(route), call);
  const bool waits = at_decoder_.withLock(
      [&](auto& counts) { return (!is_quick || counts.contains(name)) && ++counts[name] > 0; });
  if (!waits) return answer(std::move(route), call);
  decoder_.run(this, false, [this, name, route = std::move(route), call] {
    answer_late(route, call);
    at_decoder_.withLock([&](auto& counts) {
      if (--counts[name] == 0) counts.erase(name);
    });
  });
}

void Front::answer_late(const Route& route, const std::shared_ptr<HttpCall>& call) {
  answer_errors(*call, [&] {
    if (call->is_given_up()) throw given_up();
    answer(route, call);
  });
}

void Front::answer(Route route, const std::shared_ptr<HttpCall>& call) {
  using enum Route::Kind;
  if (call->is_compressed) {
    call->body = decompress(call->body, options_.max_body_bytes);
    call->reserve_for_request(call->body.size());
  }
  if (route.is_for_text()) return enqueue_text(route, call);
  if (route.kind == Models) {
    const Json all =
        models_json(route.model.empty() ? repository_.all() : repository_.locate(route.model, ""));
    return call->answer(
        {200, json_text(route.model.empty() ? Json{{"object", "list"}, {"data", all}} : all[0])});
  }
  split_off_method(route);
  if (route.kind == Infer) return enqueue(route, call);
  if (route.kind == Load || route.kind == Unload) {
    control_model(route, *call);
    return call->answer({200, "{}"});
  }
  const bool is_of_model =
      route.kind == ModelReady || route.kind == Metadata || route.kind == Config;
  call->answer(is_of_model ? HttpReply{200, json_text(describe_model(route))}
                           : describe_server(route, *call));
}

// A model's own name may have a colon too, and comes first.
void Front::split_off_method(Route& route) {
  const size_t colon = route.model.rfind(':');
  if (colon == std::string::npos || repository_.has(route.model)) return;
  route.method = route.model.substr(colon + 1);
  route.model.erase(colon);
}

void Front::enqueue(const Route& route, const std::shared_ptr<HttpCall>& call) {
  // So that only models that exist have queues.
  if (!route.version.empty() || !repository_.has(route.model))
    repository_.locate(route.model, route.version);
  InferBody body;
  std::optional<StatusError> fault;
  try {
    body = decode_request(call->body, call->json_bytes);
  } catch (const StatusError& error) {
    fault = error;
  }
  std::string().swap(call->body);
  Request& request = body.request;
  request.model = route.model;
  request.version = route.version;
  request.method = route.method;
  request.arrival = call->arrival;
  request.responder = responder_for(call, infer_protocol(route.full_name(), std::move(body.form)));
  if (fault) return refuse(request, *fault, repository_);
  if (body.timeout_us > 0) call->limit_wait(std::chrono::microseconds(body.timeout_us));
  if (body.text) return text_jobs_.start(std::move(request), std::move(body.text));
  for (const auto& [refused, error] : scheduler_.add(std::move(request)))
    refuse(refused, error, repository_);
}

void Front::enqueue_text(const Route& route, const std::shared_ptr<HttpCall>& call) {
  const TextTask task = route.kind == Route::Kind::Embeddings ? TextTask::Embed
                        : route.kind == Route::Kind::Rerank   ? TextTask::Rerank
                                                              : TextTask::Classify;
  const auto body = std::make_shared<TextBody>();
  std::optional<StatusError> fault;
  try {
    decode_text_request(task, call->body, *body);
  } catch (const StatusError& error) {
    if (body->model.empty()) throw;
    fault = error;
  }
  std::string().swap(call->body);
  if (!repository_.has(body->model)) repository_.locate(body->model, "");
  Request request{.model = body->model,
                  .arrival = call->arrival,
                  .responder = responder_for(call, text_protocol(body))};
  if (fault) return refuse(request, *fault, repository_);
  text_jobs_.start(std::move(request), {body, &body->text});
}

std::shared_ptr<Responder> Front::responder_for(std::shared_ptr<HttpCall> call,
                                                CallResponder::Protocol protocol) {
  return std::make_shared<CallResponder>(std::move(call), std::move(protocol),
                                         kLargestAnswerInBodies * options_.max_body_bytes,
                                         encoder_);
}

Json Front::describe_model(const Route& route) {
  const Catalog::Found found = repository_.find(route.model, route.version);
  ServedModel& model = found.ready();
  const ServedMethod& method = model.method(route.method);
  if (route.kind == Route::Kind::ModelReady) return {{"name", route.full_name()}, {"ready", true}};
  if (route.kind == Route::Kind::Config) return config_json(route.full_name(), model, method);
  Json metadata = metadata_json(route.full_name(), model, method);
  Json& versions = metadata["versions"] = Json::array();
  for (const auto& located : repository_.locate(route.model, route.version))
    versions.insert(versions.begin(), located.record->version);
  return metadata;
}

// Clients are not trusted, so they can only move what is in the folder.
void Front::control_model(const Route& route, const HttpCall& call) {
  const bool loads = route.kind == Route::Kind::Load;
  const bool gives_model = call.body.find("\"config\"") != std::string::npos ||
                           call.body.find("\"file:") != std::string::npos;
  if (gives_model || (loads && !small_json(call, "{}").value("parameters", Json()).empty()))
    bad_request(
        "The server loads only what is in its folder, and takes no configuration or files from a "
        "client.");
  loads ? repository_.warm(route.model, /*pins=*/false, /*again=*/true)
        : repository_.evict(route.model);
}

ServerReport Front::report_on(const Route& route) {
  ServerReport report;
  const bool names_all = route.kind == Route::Kind::Index || route.kind == Route::Kind::Page;
  for (const auto& located : route.model.empty()
                                 ? repository_.all(names_all ? &report.passed_over : nullptr)
                                 : repository_.locate(route.model, route.version))
    report.versions.emplace_back(located);
  report.loads = scheduler_.loads();
  if (host_ != nullptr) {
    report.device = host_->options().device;
    report.capacity_bytes = host_->options().capacity_bytes;
    report.worker_restarts = host_->worker_pool() != nullptr ? host_->worker_pool()->restarts() : 0;
  }
  return report;
}

HttpReply Front::describe_server(const Route& route, const HttpCall& call) {
  switch (route.kind) {
    case Route::Kind::Page:
      return status_page(report_on(route), repository_, url_for(call), !options_.token.empty());
    case Route::Kind::Index:
      return {200, json_text(index_json(
                       report_on(route),
                       small_json(call, R"({"ready": true})").value("ready", Json()) == true))};
    case Route::Kind::Metrics:
      return {200, metrics_text(report_on(route)), "text/plain; version=0.0.4; charset=utf-8"};
    case Route::Kind::Statistics:
      return {200, json_text(statistics_json(report_on(route)))};
    default:
      return {200,
              json_text({{"name", "torchrig"},
                         {"version", TORCHRIG_VERSION},
                         {"extensions",
                          {"binary_tensor_data", "model_configuration", "model_repository",
                           "schedule_policy", "sequence", "sequence(string_id)", "statistics"}}})};
  }
}

}  // namespace torchrig::detail
