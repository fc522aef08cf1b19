#include "torchrig/server/scheduling/runner.h"

#include <map>
#include <ranges>

#include <ATen/ATen.h>

#include "torchrig/server/scheduling/batch.h"
#include "torchrig/server/scheduling/padding.h"

namespace torchrig::detail {
namespace {

constexpr const char* kNeedsSequence =
    "The model keeps state from one request to the next, so each needs a \"sequence_id\" among its "
    "parameters, and the first \"sequence_start\". If all clients are meant to share the state, "
    "put "
    "\"shared_state\": true in the model's .json file.";

// Runs one batch of one method's requests on a runner.
class BatchRun {
 public:
  BatchRun(int runner, Scheduler& scheduler, Catalog& catalog, Catalog::Found found,
           const std::string& method)
      : runner_(runner), scheduler_(scheduler), catalog_(catalog), own_(std::move(found), method) {}

  void take(Scheduler::Turn& turn) {
    ServedModel& model = own_.model;
    if (int owner = -1; model.shares_state && !model.is_exclusive &&
                        !model.affinity.compare_exchange_strong(owner, runner_) &&
                        owner != runner_) {
      turn.first.runner = owner;
      return scheduler_.put_back(std::move(turn.first));
    }
    if (model.is_exclusive) scheduler_.keep_to_one_runner(turn.model);
    std::vector<Request> requests;
    requests.push_back(std::move(turn.first));
    const std::vector<Scheduler::Waiting> relatives = find_relatives(requests[0]);
    if (own_.method.is_batched) scheduler_.fill(requests, own_.method.max_batch);
    if (!relatives.empty()) scheduler_.take_along(turn, requests, own_.method.max_batch, relatives);

    std::vector<PreparedRequest> all;
    for (Request& request : requests) {
      const Callee* callee = request.model == turn.model ? &own_ : &relatives_.at(request.model);
      try {
        prepare(all.emplace_back(std::move(request), callee));
      } catch (const std::exception& error) {
        fail_request(all.back(), error);
        all.pop_back();
      }
    }
    // The states of sequences may differ in shape where their requests do not.
    for (auto start = all.begin(); start != all.end();) {
      const auto end =
          std::stable_partition(start + 1, all.end(), [&](const PreparedRequest& other) {
            return !start->has_own_state && !other.has_own_state &&
                   Padding::lets_join(start->request, start->inputs, other.request, other.inputs);
          });
      run({std::exchange(start, end), end});
    }
  }

 private:
  // The other models of its family whose requests can be in this call. It loads their variants.
  std::vector<Scheduler::Waiting> find_relatives(const Request& first) {
    std::vector<Scheduler::Waiting> found;
    const bool is_variant = !own_.model.base_name.empty();
    const std::string& base = is_variant ? own_.model.base_name : first.model;
    if (is_variant) scheduler_.join_family(first.model, base);
    if (!own_.method.is_batched || (!is_variant && !own_.model.has_variants)) return found;
    for (Scheduler::Waiting& other : scheduler_.waiting_beside(first)) {
      if (other.model != base && catalog_.base_of(other.model, other.version) != base) continue;
      scheduler_.join_family(other.model, base);
      if (!other.can_join || own_.method.family == 0 ||
          std::ssize(found) + 1 >= own_.method.max_batch)
        continue;
      try {
        const Callee& callee =
            relatives_
                .try_emplace(other.model, catalog_.find(other.model, other.version), first.method)
                .first->second;
        other.most_rows = callee.method.max_batch;
        if (callee.method.is_batched && callee.method.family == own_.method.family)
          found.push_back(std::move(other));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its own turn reports it.
      }
    }
    return found;
  }

  static void prepare(PreparedRequest& prepared) {
    const auto& [found, model, method] = *prepared.callee;
    using enum ServedModel::Sequencing;
    Request& request = prepared.request;
    if (!request.responder->start()) throw given_up();
    if (request.part && request.part->identity != model.identity)
      throw StatusError(Status::Conflict, "The model has been replaced.");
    if (request.state && (request.state->identity != model.identity ||
                          request.state->version != found.tally->version)) {
      if (request.state->version != found.tally->version && !is_start(request))
        bad_request("The sequence began on version ", request.state->version, '.');
      if (request.state->version == found.tally->version) {
        // It can never go on, so its id is free again.
        request.state.reset();
        if (!is_start(request))
          throw StatusError(
              Status::NotFound,
              "The sequence has ended, since the model's file has been replaced. Start a new one.");
      }
    }
    if (request.step && model.sequencing == Refused)
      bad_request(
          "The server can keep no state apart for this model. Leave out the sequence_id, and send "
          "the state as an input.");
    prepared.keeps_sequence = request.step && model.sequencing == Kept;
    if (prepared.keeps_sequence) {
      check_step(request);
    } else if (model.needs_sequence(method)) {
      bad_request(kNeedsSequence);
    }
    prepared.has_own_state =
        prepared.keeps_sequence &&
        (model.has_own_state || (request.state && !request.state->own.empty()));
    prepared.inputs = method.binding.arrange(request);
    model.check(method, prepared.inputs);
  }

  static bool is_start(const Request& request) { return request.step && request.step->starts; }

  static void check_step(const Request& request) {
    if (is_start(request) && request.state)
      throw StatusError(Status::Conflict,
                        "A sequence with that sequence_id is live. Choose another id, or end that "
                        "sequence first.");
    if (!is_start(request) && !request.state)
      bad_request(
          "No sequence with that sequence_id is live: it has not started, has ended, was idle "
          "for too long, or has lost a step. Start one with \"sequence_start\".");
  }

  void run(Batch batch) {
    static const Tensors from_file;
    const auto start = ServerClock::now();
    const std::vector<Batch> parts = parts_of(batch);
    RequestStatistics::Times times{};
    std::vector<TensorsByName> outputs;
    Outcome outcome;
    try {
      const TensorsByName inputs = joined_inputs(batch);
      std::vector<ModelRows> models;
      for (size_t i = 0; parts.size() > 1 && i < parts.size(); ++i)
        models.push_back({&parts[i][0].callee->model, count_rows(parts[i])});
      const auto& state = batch[0].request.state;
      const Tensors* own = !batch[0].has_own_state ? nullptr : state ? &state->own : &from_file;
      const Callee& callee = *batch[0].callee;
      times[0] = ServerClock::now() - start;
      outcome = callee.model.run(
          {callee.method, inputs, own, runner_, batch.size(), models, lengths_in(batch)});
      times[1] = ServerClock::now() - start - times[0];
      outputs = split_outputs(std::move(outcome.outputs), batch, rows_of(inputs));
    } catch (const WritesToItself&) {
      return handle_write(batch);
    } catch (const FileHasChanged&) {
      return try_later(batch);
    } catch (const NoWorker&) {
      return try_later(batch);
    } catch (const std::exception& error) {
      return batch.size() == 1 ? fail_request(batch[0], error) : run_one_by_one(batch);
    }
    if (outputs.empty()) {
      for (const Batch part : parts) part[0].callee->method.is_batched = false;
      return run_one_by_one(batch);
    }
    times[2] = ServerClock::now() - start - times[0] - times[1];

    std::vector<const Request*> requests;
    for (const PreparedRequest& each : batch) requests.push_back(&each.request);
    scheduler_.record_call(requests, outcome.time);
    for (const Batch part : parts) count_execution(part, start, times, parts.size() > 1);
    for (size_t i = 0; i < batch.size(); ++i)
      answer(batch[i], std::move(outputs[i]), outcome.own_state);
  }

  static void count_execution(Batch part, ServerClock::time_point start,
                              const RequestStatistics::Times& times, bool is_mixed) {
    const ServedMethod& method = part[0].callee->method;
    const bool has_rows = method.is_batched || method.binding.max_batch_size > 0;
    const int64_t rows = has_rows ? std::max<int64_t>(count_rows(part), 1) : 1;
    part[0].callee->found.tally->count([&](RequestStatistics& statistics) {
      for (const PreparedRequest& each : part) statistics.queue.add(start - each.request.arrival);
      statistics.add_execution(rows, std::ssize(part), times);
      if (is_mixed) statistics.mixed += std::ssize(part);
    });
  }

  // A sequence moves on if and only if its client gets the answer.
  void answer(const PreparedRequest& prepared, TensorsByName outputs, const Tensors& own_state) {
    const Request& request = prepared.request;
    const auto& [found, model, method] = *prepared.callee;
    std::shared_ptr<const SequenceState> state;
    try {
      TensorsByName pairs = request.state ? request.state->pairs : TensorsByName();
      outputs = method.binding.present(std::move(outputs), pairs);
      if (prepared.keeps_sequence && request.step && !request.step->ends) {
        state =
            std::make_shared<SequenceState>(found.tally->version, model.identity,
                                            model.sequence_idle_time, std::move(pairs), own_state);
        scheduler_.make_room(request, state->bytes());
      }
      request.responder->accept(outputs);
    } catch (const std::exception& error) {
      return fail_request(prepared, error);
    }
    if (request.step) scheduler_.advance(request, std::move(state));
    count_answer(prepared, Status::Ok);
    request.responder->succeed(found.tally->version, std::move(outputs));
  }

  // Counted first, so that a client that has its answer finds it in the statistics.
  static void count_answer(const PreparedRequest& prepared, Status status) {
    if (prepared.request.part) return;
    prepared.callee->found.tally->count(
        [&](RequestStatistics& all) { all.add_answer(status, prepared.request.arrival); });
  }

  void fail_request(const PreparedRequest& prepared, const std::exception& error) const {
    const Request& request = prepared.request;
    const StatusError failure = status_error_for(error);
    if (request.step && request.state) scheduler_.fail_step(request, failure.status);
    if (request.step && !request.state) scheduler_.advance(request, nullptr);
    count_answer(prepared, failure.status);
    request.responder->fail(failure);
  }

  // TorchScript's writes to its tensors show only in a call.
  void handle_write(Batch batch) {
    if (batch.size() > 1) return run_one_by_one(batch);
    PreparedRequest& only = batch[0];
    only.callee->method.is_batched = false;
    if (!only.callee->model.can_keep_writes || only.has_own_state) {
      return fail_request(only, StatusError(Status::Unavailable,
                                            "The model cannot be served: ", kStateIsNotShared));
    }
    if (!only.keeps_sequence)
      return fail_request(only, StatusError(Status::InvalidArgument, kNeedsSequence));
    only.has_own_state = only.callee->model.has_own_state = true;
    run(batch);
  }

  void try_later(Batch batch) {
    for (PreparedRequest& each : std::views::reverse(batch)) {
      if (++each.request.retries <= 20) {
        scheduler_.put_back(std::move(each.request));
      } else {
        fail_request(
            each,
            StatusError(Status::Unavailable,
                        "The model's file keeps changing, or its workers keep ending. Try again."));
      }
    }
  }

  // So that a request that fails harms no other. Each has a turn of its own, as it may be slow.
  void run_one_by_one(Batch batch) {
    for (PreparedRequest& each : std::views::reverse(batch)) {
      each.request.runs_alone = true;
      scheduler_.put_back(std::move(each.request));
    }
  }

  int runner_;
  Scheduler& scheduler_;
  Catalog& catalog_;
  Callee own_;
  std::map<std::string, Callee> relatives_;
};

}  // namespace

void refuse(const Request& request, const StatusError& error, Catalog& catalog) {
  if (request.part) return request.responder->fail(error);
  try {
    catalog.tally_of(request.model, request.version)->count([&](RequestStatistics& statistics) {
      statistics.add_answer(error.status, request.arrival);
    });
  } catch (const StatusError& missing) {
    return request.responder->fail(missing);
  }
  request.responder->fail(error);
}

void run_turn(Scheduler::Turn turn, int runner, Scheduler& scheduler, Catalog& catalog) {
  const AtExit end([&] { scheduler.end(turn); });
  Request& first = turn.first;
  std::optional<BatchRun> batch_run;
  bool is_gone = false;
  try {
    if (first.responder->is_given_up()) throw given_up();
    is_gone = first.state && first.state->version == first.version;
    Catalog::Found found = catalog.find(first.model, first.version);
    is_gone = false;
    batch_run.emplace(runner, scheduler, catalog, std::move(found), first.method);
  } catch (const std::exception& error) {
    const StatusError failure = status_error_for(error);
    // A sequence ends with its version.
    if (is_gone && failure.status == Status::NotFound) {
      scheduler.advance(first, nullptr);
    } else if (first.step) {
      scheduler.fail_step(first, failure.status);
    }
    return refuse(first, failure, catalog);
  }
  batch_run->take(turn);
}

}  // namespace torchrig::detail
