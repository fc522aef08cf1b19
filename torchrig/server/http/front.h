#pragma once

#include <c10/util/Synchronized.h>

#include "torchrig/pool/executor.h"
#include "torchrig/server/http/call_responder.h"
#include "torchrig/server/http/report.h"
#include "torchrig/server/http/routes.h"
#include "torchrig/server/scheduling/text_jobs.h"

namespace torchrig::detail {

/// Answers HTTP calls: it turns those for inference into requests for the scheduler, and answers
/// the others itself. What is too slow for the connections' thread goes to its helpers.
class Front : Immovable {
 public:
  /// Each gives the reason why not, or else nothing. They must be quick.
  struct Health {
    std::function<std::string()> why_not_live;
    std::function<std::string()> why_not_ready;
  };

  /// `host` is null for no folder.
  Front(const HttpOptions& options, Repository& repository, Scheduler& scheduler, ModelHost* host,
        Health health)
      : options_(options),
        repository_(repository),
        scheduler_(scheduler),
        host_(host),
        health_(std::move(health)),
        text_jobs_(scheduler, repository) {}

  /// As HttpServer::Handler.
  void handle(const std::shared_ptr<HttpCall>& call);

 private:
  void decode(Route route, const std::shared_ptr<HttpCall>& call);
  void answer_late(const Route& route, const std::shared_ptr<HttpCall>& call);
  void answer(Route route, const std::shared_ptr<HttpCall>& call);
  void split_off_method(Route& route);
  void enqueue(const Route& route, const std::shared_ptr<HttpCall>& call);
  void enqueue_text(const Route& route, const std::shared_ptr<HttpCall>& call);
  std::shared_ptr<Responder> responder_for(std::shared_ptr<HttpCall> call,
                                           CallResponder::Protocol protocol);
  HttpReply describe_server(const Route& route, const HttpCall& call);
  Json describe_model(const Route& route);
  void control_model(const Route& route, const HttpCall& call);
  ServerReport report_on(const Route& route);

  HttpOptions options_;
  Repository& repository_;
  Scheduler& scheduler_;
  ModelHost* host_;
  Health health_;
  /// How many requests each model has there.
  c10::Synchronized<std::map<std::string, int>> at_decoder_;
  Executor encoder_{1};
  TextJobs text_jobs_;
  Executor decoder_{1};
  Executor helpers_{3};
};

}  // namespace torchrig::detail
