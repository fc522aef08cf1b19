#include "torchrig/server/service.h"

#include <ATen/Parallel.h>

#include "torchrig/core/streams.h"
#include "torchrig/server/scheduling/runner.h"

namespace torchrig::detail {
namespace {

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

HttpOptions http_options(const ServerOptions& options) {
  return {options.host,           options.port,          options.token,
          options.timeout,        options.idle_timeout,  options.max_connections,
          options.max_body_bytes, options.allow_no_token};
}

SchedulerOptions scheduler_options(const ServerOptions& options,
                                   const std::optional<FolderOptions>& folder) {
  return {options.max_queue, folder ? folder->max_state_bytes : 0,
          folder ? folder->call_timeout : options.timeout / 4};
}

}  // namespace

Service::Service(const ServerOptions& options, const std::optional<FolderOptions>& folder)
    : options_(checked_options(options)),
      host_(folder ? std::make_unique<ModelHost>(*folder,
                                                 kLargestAnswerInBodies * options.max_body_bytes)
                   : nullptr),
      repository_(host_.get()),
      scheduler_(scheduler_options(options, folder)),
      upkeep_(host_ ? std::make_unique<Upkeep>(*host_, repository_, [this] { scheduler_.tidy(); })
                    : nullptr),
      front_(http_options(options), repository_, scheduler_, host_.get(),
             {[this] { return why_not_live(); },
              [this] { return upkeep_ ? upkeep_->why_not_ready() : ""; }}) {
  if (host_) watch(host_->options().device);
  http_ =
      std::make_unique<HttpServer>(http_options(options), std::bind_front(&Front::handle, &front_));
  for (int i = 0; i < (folder && folder->workers > 0 ? folder->workers : options.threads); ++i)
    runners_.emplace_back([this, i](const std::stop_token& stop) { run_requests(i, stop); });
}

Service::~Service() {
  finish();
}

void Service::finish() {
  http_->drain();
  if (host_ && host_->worker_pool() != nullptr) host_->worker_pool()->stop();
}

void Service::watch(at::Device device) {
  devices_.withLock([&](auto& all) { all.insert(device); });
}

std::string Service::why_not_live() const {
  for (const at::Device device : devices_.withLock([](const auto& all) { return all; })) {
    if (has_failed(device))
      return concat("The device ", device, " has failed. Restart the server.");
  }
  return {};
}

// While a runner has no worker, it leaves the requests to the others.
void Service::run_requests(int runner, const std::stop_token& stop) {
  at::init_num_threads();
  WorkerPool* const workers = host_ ? host_->worker_pool() : nullptr;
  while (!stop.stop_requested()) {
    if (auto turn = scheduler_.take(runner, stop))
      run_turn(std::move(*turn), runner, scheduler_, repository_);
    if (workers != nullptr) workers->wait_for_worker(runner, stop);
  }
}

}  // namespace torchrig::detail
