#include "cli/serve.h"

#include <semaphore.h>
#include <sys/resource.h>

#include <csignal>
#include <iostream>

#include "torchrig/core/environment.h"
#include "torchrig/core/warnings.h"
#include "torchrig/cpu/spare_memory.h"
#include "torchrig/cpu/tuning.h"
#include "torchrig/server/service.h"
#include "torchrig/server/workers/worker.h"

namespace torchrig::cli {
namespace {

std::chrono::milliseconds in_milliseconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

detail::FolderOptions folder_options(const ServeOptions& options) {
  // The rest is for activations, requests and the processes themselves.
  const int64_t spare = std::max<int64_t>(detail::spare_memory(), 64 << 20);
  const auto or_usual = [](int64_t given, int64_t most, int64_t share) {
    return given > 0 ? given : std::min(most, share >> 20 << 20);
  };
  detail::FolderOptions folder{
      std::filesystem::absolute(options.folder), at::Device(options.device),
      or_usual(options.capacity_bytes, int64_t{4} << 30, spare / 2), options.workers};
  folder.worker_command = {"torchrig", kWorkerCommand};
  for (const std::string& library : options.libraries)
    folder.libraries.push_back(std::filesystem::absolute(library));
  folder.trust_native_code = options.trust_native_code;
  folder.call_timeout = in_milliseconds(options.call_seconds > 0 ? options.call_seconds
                                                                 : options.timeout_seconds / 4);
  folder.max_state_bytes = or_usual(options.max_state_bytes, int64_t{1} << 30, spare / 8);
  folder.max_programs = options.max_programs;
  folder.preload = options.preload;
  folder.pin = options.pin;
  using enum detail::LogLevel;
  folder.log = {options.log_level == "info"      ? Info
                : options.log_level == "warning" ? Warning
                                                 : Error,
                options.log_format == "json"};
  return folder;
}

// Only the first few programs are read, so that a large folder starts as quickly as a small one.
void print_welcome(detail::Service& service, const detail::FolderOptions& options, bool has_token) {
  constexpr size_t kMostListed = 50;
  constexpr size_t kMostRead = 5;
  const std::string url = service.http().url();
  const auto records = service.repository().all();
  std::string text =
      detail::concat("Serving ", detail::escape(options.folder.string()), " at ", url, ", with ",
                     options.workers, options.workers == 1 ? " worker and " : " workers and ",
                     detail::format_bytes(options.capacity_bytes), " for weights\n");
  std::string command;
  for (size_t i = 0; i < std::min(records.size(), kMostListed); ++i) {
    const detail::ModelRecord& record = *records[i].record;
    text += detail::concat("  ", detail::escape(record.name), ", version ", record.version, '\n');
    if (!command.empty() || i >= kMostRead) continue;
    try {
      const auto found = service.repository().find(record.name, "");
      command = detail::curl_command(url, record.name, found.ready(), found.ready().method(""),
                                     has_token);
    } catch (const detail::StatusError&) {
      continue;
    }
  }
  if (records.size() > kMostListed)
    text += detail::concat("  and ", records.size() - kMostListed, " more\n");
  if (records.empty()) text += "  It has no models yet. Put NAME.pt2 there, or NAME/model.pt2.\n";
  if (command.empty())
    command = detail::concat("curl -X POST ", url, "/v2/repository/index",
                             has_token ? R"( -H "Authorization: Bearer $TORCHRIG_TOKEN")" : "");
  std::cout << text << "Try:\n" << command << '\n' << std::flush;
}

}  // namespace

int serve(const ServeOptions& options) {
  // A handler, since libraries may have started threads that a mask would not reach.
  static sem_t asked_to_stop;
  ::sem_init(&asked_to_stop, 0, 0);
  struct sigaction action{};
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  action.sa_handler = [](int /*signal*/) { ::sem_post(&asked_to_stop); };
  for (const int signal : {SIGTERM, SIGINT}) ::sigaction(signal, &action, nullptr);
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }

  detail::remove_openmp_file();
  const CpuTuning tuning;
  const ServerOptions server{.host = options.host,
                             .port = options.port,
                             .token = detail::env_text("TORCHRIG_TOKEN").value_or(""),
                             .timeout = in_milliseconds(options.timeout_seconds),
                             .idle_timeout = in_milliseconds(options.idle_seconds),
                             .max_queue = options.max_queue,
                             .max_connections = options.max_connections,
                             .max_body_bytes = options.max_body_bytes,
                             .allow_no_token = options.allow_no_token};
  const detail::FolderOptions folder = folder_options(options);
  set_warning_handler([log = folder.log](const std::string& message) {
    detail::Log(log).write(detail::LogLevel::Warning, "warning", "", message);
  });
  detail::Service service(server, folder);
  print_welcome(service, folder, !server.token.empty());
  while (::sem_wait(&asked_to_stop) != 0) {
  }
  service.finish();
  // Without workers, a model that hangs would keep the destructors waiting.
  std::_Exit(0);
}

int serve_as_worker() {
  return detail::run_worker();
}

}  // namespace torchrig::cli
