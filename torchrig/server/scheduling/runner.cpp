#include "torchrig/server/scheduling/runner.h"

#include <ranges>

#include <ATen/ATen.h>

namespace torchrig::detail {
namespace {

constexpr const char* kNeedsSequence =
    "The model keeps state from one request to the next, so each needs a \"sequence_id\" among its "
    "parameters, and the first \"sequence_start\". If all clients are meant to share the state, "
    "put "
    "\"shared_state\": true in the model's .json file.";

// A request that is ready to run.
struct PreparedRequest {
  Request request;
  TensorsByName inputs = {};
  bool keeps_sequence = false;
  bool has_own_state = false;
};

using Batch = std::span<PreparedRequest>;

TensorsByName joined_inputs(Batch batch) {
  TensorsByName joined = batch[0].inputs;
  for (size_t i = 0; batch.size() > 1 && i < joined.size(); ++i) {
    Tensors parts;
    for (const PreparedRequest& each : batch)
      parts.push_back(*find_tensor(each.inputs, joined[i].first));
    joined[i].second = at::cat(parts);
  }
  return joined;
}

// Empty unless each output has a row for each row of the inputs.
std::vector<TensorsByName> split_outputs(TensorsByName outputs, Batch batch, int64_t rows) {
  if (batch.size() == 1) return {std::move(outputs)};
  std::vector<TensorsByName> all(batch.size());
  for (const auto& [name, output] : outputs) {
    if (output.dim() == 0 || output.size(0) != rows) return {};
    int64_t start = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      const int64_t own = batch[i].inputs[0].second.size(0);
      all[i].emplace_back(name, output.narrow(0, std::exchange(start, start + own), own));
    }
  }
  return all;
}

// Runs one batch of one method's requests on a runner.
class BatchRun {
 public:
  BatchRun(int runner, Scheduler& scheduler, Catalog::Found found, const std::string& method)
      : runner_(runner),
        scheduler_(scheduler),
        found_(std::move(found)),
        model_(found_.ready()),
        method_(model_.method(method)) {}

  void take(Request first) {
    if (int owner = -1; model_.shares_state && !model_.is_exclusive &&
                        !model_.affinity.compare_exchange_strong(owner, runner_) &&
                        owner != runner_) {
      first.runner = owner;
      return scheduler_.put_back(std::move(first));
    }
    if (model_.is_exclusive) scheduler_.keep_to_one_runner(first.model);
    std::vector<Request> requests;
    requests.push_back(std::move(first));
    if (method_.is_batched) scheduler_.fill(requests, method_.max_batch);
    std::vector<PreparedRequest> all;
    for (Request& request : requests) {
      try {
        prepare(all.emplace_back(std::move(request)));
      } catch (const std::exception& error) {
        fail_request(all.back().request, error);
        all.pop_back();
      }
    }
    // The states of sequences may differ in shape where their requests do not.
    for (auto start = all.begin(); start != all.end();) {
      const auto end =
          std::stable_partition(start + 1, all.end(), [&](const PreparedRequest& other) {
            return !start->has_own_state && !other.has_own_state &&
                   can_join(start->inputs, other.inputs);
          });
      run({std::exchange(start, end), end});
    }
  }

 private:
  void prepare(PreparedRequest& prepared) const {
    using enum ServedModel::Sequencing;
    Request& request = prepared.request;
    if (!request.responder->start()) throw given_up();
    if (request.state && (request.state->identity != model_.identity ||
                          request.state->version != found_.tally->version)) {
      if (request.state->version != found_.tally->version && !is_start(request))
        bad_request("The sequence began on version ", request.state->version, '.');
      if (request.state->version == found_.tally->version) {
        // It can never go on, so its id is free again.
        request.state.reset();
        if (!is_start(request))
          throw StatusError(
              Status::NotFound,
              "The sequence has ended, since the model's file has been replaced. Start a new one.");
      }
    }
    if (request.step && model_.sequencing == Refused)
      bad_request(
          "The server can keep no state apart for this model. Leave out the sequence_id, and send "
          "the state as an input.");
    prepared.keeps_sequence = request.step && model_.sequencing == Kept;
    if (prepared.keeps_sequence) {
      check_step(request);
    } else if (model_.needs_sequence(method_)) {
      bad_request(kNeedsSequence);
    }
    prepared.has_own_state =
        prepared.keeps_sequence &&
        (model_.has_own_state || (request.state && !request.state->own.empty()));
    prepared.inputs = method_.binding.arrange(request);
    model_.check(method_, prepared.inputs);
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
    RequestStatistics::Times times{};
    std::vector<TensorsByName> outputs;
    Outcome outcome;
    int64_t rows = 0;
    try {
      const TensorsByName inputs = joined_inputs(batch);
      rows = rows_of(inputs);
      const auto& state = batch[0].request.state;
      const Tensors* own = !batch[0].has_own_state ? nullptr : state ? &state->own : &from_file;
      times[0] = ServerClock::now() - start;
      outcome = model_.run({method_, inputs, own, runner_, batch.size()});
      times[1] = ServerClock::now() - start - times[0];
      outputs = split_outputs(std::move(outcome.outputs), batch, rows);
    } catch (const WritesToItself&) {
      return handle_write(batch);
    } catch (const FileHasChanged&) {
      return try_later(batch);
    } catch (const NoWorker&) {
      return try_later(batch);
    } catch (const std::exception& error) {
      return batch.size() == 1 ? fail_request(batch[0].request, error) : run_one_by_one(batch);
    }
    if (outputs.empty()) {
      method_.is_batched = false;
      return run_one_by_one(batch);
    }
    times[2] = ServerClock::now() - start - times[0] - times[1];
    std::vector<const Request*> requests;
    for (const PreparedRequest& each : batch) requests.push_back(&each.request);
    scheduler_.record_call(requests, outcome.time);
    found_.tally->count([&](RequestStatistics& statistics) {
      for (const Request* each : requests) statistics.queue.add(start - each->arrival);
      const bool has_rows = method_.is_batched || method_.binding.max_batch_size > 0;
      statistics.add_execution(has_rows ? std::max<int64_t>(rows, 1) : 1, std::ssize(batch), times);
    });
    for (size_t i = 0; i < batch.size(); ++i)
      answer(batch[i], std::move(outputs[i]), outcome.own_state);
  }

  // A sequence moves on if and only if its client gets the answer.
  void answer(const PreparedRequest& prepared, TensorsByName outputs, const Tensors& own_state) {
    const Request& request = prepared.request;
    std::shared_ptr<const SequenceState> state;
    try {
      TensorsByName pairs = request.state ? request.state->pairs : TensorsByName();
      outputs = method_.binding.present(std::move(outputs), pairs);
      if (prepared.keeps_sequence && request.step && !request.step->ends) {
        state =
            std::make_shared<SequenceState>(found_.tally->version, model_.identity,
                                            model_.sequence_idle_time, std::move(pairs), own_state);
        scheduler_.make_room(request, state->bytes());
      }
      request.responder->accept(outputs);
    } catch (const std::exception& error) {
      return fail_request(request, error);
    }
    if (request.step) scheduler_.advance(request, std::move(state));
    count_answer(request, Status::Ok);
    request.responder->succeed(found_.tally->version, std::move(outputs));
  }

  // Counted first, so that a client that has its answer finds it in the statistics.
  void count_answer(const Request& request, Status status) const {
    found_.tally->count([&](RequestStatistics& all) { all.add_answer(status, request.arrival); });
  }

  void fail_request(const Request& request, const std::exception& error) const {
    const StatusError failure = status_error_for(error);
    if (request.step && request.state) scheduler_.fail_step(request, failure.status);
    if (request.step && !request.state) scheduler_.advance(request, nullptr);
    count_answer(request, failure.status);
    request.responder->fail(failure);
  }

  // TorchScript's writes to its tensors show only in a call.
  void handle_write(Batch batch) {
    if (batch.size() > 1) return run_one_by_one(batch);
    method_.is_batched = false;
    if (!model_.can_keep_writes || batch[0].has_own_state) {
      return fail_request(
          batch[0].request,
          StatusError(Status::Unavailable, "The model cannot be served: ", kStateIsNotShared));
    }
    if (!batch[0].keeps_sequence)
      return fail_request(batch[0].request, StatusError(Status::InvalidArgument, kNeedsSequence));
    batch[0].has_own_state = model_.has_own_state = true;
    run(batch);
  }

  void try_later(Batch batch) {
    for (PreparedRequest& each : std::views::reverse(batch)) {
      if (++each.request.retries <= 20) {
        scheduler_.put_back(std::move(each.request));
      } else {
        fail_request(
            each.request,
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
  Catalog::Found found_;
  ServedModel& model_;
  ServedMethod& method_;
};

}  // namespace

void refuse(const Request& request, const StatusError& error, Catalog& catalog) {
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
    batch_run.emplace(runner, scheduler, std::move(found), first.method);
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
  batch_run->take(std::move(first));
}

}  // namespace torchrig::detail
