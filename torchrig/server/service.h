#pragma once

#include <c10/util/Synchronized.h>

#include "torchrig/server/http/front.h"
#include "torchrig/server/models/upkeep.h"
#include "torchrig/server/server.h"

namespace torchrig::detail {

/// A running server, which owns and joins its parts: the state behind rig::Server and `torchrig
/// serve`.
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
  std::string why_not_live() const;
  void run_requests(int runner, const std::stop_token& stop);

  ServerOptions options_;
  std::unique_ptr<ModelHost> host_;
  Repository repository_;
  c10::Synchronized<std::unordered_set<at::Device>> devices_;
  // All that follows holds calls, which must go before this does.
  std::unique_ptr<HttpServer> http_;
  Scheduler scheduler_;
  std::unique_ptr<Upkeep> upkeep_;
  Front front_;
  std::vector<std::jthread> runners_;
};

}  // namespace torchrig::detail
