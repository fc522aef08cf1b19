#include "torchrig/server/service.h"

#include "torchrig/core/streams.h"
#include "torchrig/server/runner.h"

namespace torchrig::detail {
namespace {

// Reading more than this would hold up the other connections.
constexpr size_t kQuickBody = 128 << 10;

ServerOptions checked_options(const ServerOptions& options) {
  const auto require = [](const char* name, int64_t value, int64_t low, int64_t high) {
    if (value < low || value > high)
      fail("ServerOptions::", name, " is ", value, ", but must be from ", low, " to ", high, '.');
  };
  constexpr int64_t kYearInMs = 31'536'000'000;
  require("port", options.port, 0, 65535);
  require("timeout", options.timeout.count(), 1, kYearInMs);
  require("idle_timeout", options.idle_timeout.count(), 1, kYearInMs);
  require("max_queue", options.max_queue, 1, 1'000'000);
  require("max_connections", options.max_connections, 1, 1'000'000);
  require("max_body_bytes", options.max_body_bytes, 1, int64_t{1} << 30);
  require("threads", options.threads, 1, 1024);
  if (std::ranges::any_of(options.token, [](unsigned char c) { return c <= ' ' || c >= 0x7f; }))
    fail("The token must be printable ASCII, with no spaces.");
  return options;
}

void answer_errors(HttpCall& call, const std::function<void()>& work) {
  try {
    work();
  } catch (const StatusError& status_error) {
    call.answer(error_reply(status_error.status, status_error.what()));
  } catch (const std::exception& error) {
    call.answer(error_reply(kModelFailed, reason(error)));
  }
}

}  // namespace

Service::Service(const ServerOptions& options, const std::optional<FolderOptions>& folder)
    : options_(checked_options(options)),
      files_(folder ? std::make_unique<ModelFiles>(*folder) : nullptr),
      repository_(files_.get()),
      queues_(options.max_queue) {
  if (files_) watch(files_->options().device);
  http_ = std::make_unique<HttpServer>(
      HttpOptions{options.host, options.port, options.token, options.timeout, options.idle_timeout,
                  options.max_connections, options.max_body_bytes, options.allow_no_token},
      [this](const std::shared_ptr<HttpCall>& call) {
        answer_errors(*call, [&] { handle(call); });
      });
  for (int i = 0; i < (folder && folder->workers > 0 ? folder->workers : options.threads); ++i)
    runners_.emplace_back([this, i](const std::stop_token& stop) {
      run_requests(i, queues_, repository_, files_ ? files_->worker_pool() : nullptr, stop);
    });
}

Service::~Service() {
  finish();
}

void Service::finish() {
  http_->drain();
  if (files_ && files_->worker_pool() != nullptr) files_->worker_pool()->stop();
}

void Service::watch(at::Device device) {
  devices_.withLock([&](auto& all) { all.insert(device); });
}

void Service::require_working_devices() {
  for (const at::Device device : devices_.withLock([](const auto& all) { return all; })) {
    if (has_failed(device))
      throw StatusError(kUnavailable, "The device ", device, " has failed. Restart the server.");
  }
}

void Service::handle(const std::shared_ptr<HttpCall>& call) {
  const Route route = Route::of(*call);
  if (route.kind == Route::Kind::Health) require_working_devices();
  const auto work = [this, route, call] {
    if (route.kind == Route::Kind::Infer) return enqueue(route, call);
    call->answer(describe(
        route, *call, repository_,
        files_ && files_->worker_pool() != nullptr ? files_->worker_pool()->restarts() : 0));
  };
  const bool is_quick = route.kind == Route::Kind::Health ||
                        (route.kind == Route::Kind::Infer && call->body.size() <= kQuickBody);
  if (is_quick) return work();
  // Each kind of request has one helper at a time, so none can take them all.
  static constexpr std::array<char, 16> kOwners{};
  helpers_.run(&kOwners[static_cast<size_t>(route.kind)], false, [call, work] {
    answer_errors(*call, [&] {
      if (Inference{{}, call, {}}.is_given_up()) throw given_up();
      work();
    });
  });
}

void Service::enqueue(const Route& route, const std::shared_ptr<HttpCall>& call) {
  // So that only models that exist have queues.
  if (!route.version.empty() || !repository_.knows(route.model))
    repository_.versions(route.model, route.version);
  Inference inference{{route.model, route.version}, call, {}};
  try {
    inference.request = decode_request(call->body, call->json_bytes);
  } catch (const StatusError& status_error) {
    return refuse(inference, status_error, repository_);
  }
  std::string().swap(call->body);
  if (inference.request.timeout_us > 0)
    call->limit_time(std::chrono::microseconds(inference.request.timeout_us));
  for (const Inference& refused : queues_.add(std::move(inference))) {
    refuse(refused,
           refused.call != call
               ? given_up()
               : StatusError(kTooManyRequests, "The model has ", options_.max_queue,
                             " requests waiting, which is the limit. Try again later."),
           repository_);
  }
}

}  // namespace torchrig::detail
