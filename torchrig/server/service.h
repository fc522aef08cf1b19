#pragma once

#include <c10/util/Synchronized.h>

#include "torchrig/pool/executor.h"
#include "torchrig/server/queues.h"
#include "torchrig/server/routes.h"

namespace torchrig::detail {

/// A running server: the state behind rig::Server and `torchrig serve`.
class Service : Immovable {
 public:
  /// With a folder, that has as many runners as workers.
  Service(const ServerOptions& options, const std::optional<FolderOptions>& folder);
  ~Service();

  /// Answers what was accepted, and ends the workers. A model in this process may still be running.
  void finish();

  /// The server is not live once that device has failed.
  void watch(at::Device device);

  Repository& repository() { return repository_; }
  const HttpServer& http() const { return *http_; }

 private:
  void handle(const std::shared_ptr<HttpCall>& call);
  void require_working_devices();
  void enqueue(const Route& route, const std::shared_ptr<HttpCall>& call);

  ServerOptions options_;
  std::unique_ptr<ModelFiles> files_;
  Repository repository_;
  c10::Synchronized<std::unordered_set<at::Device>> devices_;
  // All that follows holds calls, which must go before this does.
  std::unique_ptr<HttpServer> http_;
  Queues queues_;
  /// For what is too slow for the HTTP server's thread.
  Executor helpers_{3};
  std::vector<std::jthread> runners_;
};

}  // namespace torchrig::detail
