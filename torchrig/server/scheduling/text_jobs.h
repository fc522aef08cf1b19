#pragma once

#include <c10/util/Synchronized.h>

#include "torchrig/pool/executor.h"
#include "torchrig/server/scheduling/scheduler.h"
#include "torchrig/server/scheduling/served_model.h"
#include "torchrig/server/scheduling/text_model.h"

namespace torchrig::detail {

/// Tokenizes requests' texts on threads of its own, hands them to the scheduler in parts, and
/// answers each request once, with a row of the model's outputs for each text.
class TextJobs : Immovable {
 public:
  TextJobs(Scheduler& scheduler, Catalog& catalog) : scheduler_(scheduler), catalog_(catalog) {}

  /// `request` has all but its inputs. This is quick.
  void start(Request request, std::shared_ptr<TextRequest> text);

 private:
  class Job;

  Scheduler& scheduler_;
  Catalog& catalog_;
  /// Each job holds its model's, so the count of its owners is that of the jobs.
  c10::Synchronized<std::map<std::string, std::weak_ptr<char>>> tickets_;
  Executor readers_{3};
};

}  // namespace torchrig::detail
