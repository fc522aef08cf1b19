#include "torchrig/server/runner.h"

#include <ATen/Parallel.h>

#include "torchrig/server/batching.h"

namespace torchrig::detail {
namespace {

// Counted first, so that a client that has its answer finds it in the statistics.
void answer(const Inference& inference, HttpReply reply, ModelRecord& record) {
  const HttpStatus status = inference.call->is_overdue ? kUnavailable : reply.status;
  record.count([&](ModelStatistics& statistics) {
    statistics.add_answer(status, ServerClock::now() - inference.call->arrival);
  });
  inference.call->answer(std::move(reply));
}

// Collects one batch of a model's requests, runs it on a runner, and answers them.
class BatchRun {
 public:
  BatchRun(int runner, Queues& queues, Repository::Found found)
      : runner_(runner), queues_(queues), found_(std::move(found)), model_(found_.ready()) {}

  void take(Inference first) {
    std::vector<Inference> batch;
    batch.push_back(std::move(first));
    if (int owner = -1; model_.needs_affinity &&
                        !model_.affinity.compare_exchange_strong(owner, runner_) &&
                        owner != runner_)
      return queues_.put_back(std::move(batch), owner);
    const AtExit leave([&] {
      if (!model_.keeps_affinity) model_.affinity = -1;
    });
    if (model_.is_batched) add_mates(batch);
    std::vector<Tensors> inputs;
    std::erase_if(batch, [&](const Inference& each) {
      try {
        if (each.is_given_up()) throw given_up();
        if (each.request.is_in_sequence && !model_.signature.shared_state)
          bad_request(
              "The server keeps no state for a sequence_id. Leave that out, and send the state as "
              "an input.");
        inputs.push_back(model_.arrange(each.request.inputs));
        return false;
      } catch (const std::exception& error) {
        fail_request(each, error);
        return true;
      }
    });
    if (!batch.empty()) run(batch, inputs);
  }

 private:
  void add_mates(std::vector<Inference>& batch) {
    const Inference::Key key = batch[0].key;
    const TensorsByName first = batch[0].request.inputs;
    int64_t rows = rows_of(first);
    queues_.take_more(
        key,
        [&](const Inference& other) {
          const int64_t more = rows_of(other.request.inputs);
          const bool joins =
              rows + more <= model_.signature.max_batch && can_join(first, other.request.inputs);
          rows += joins ? more : 0;
          return joins;
        },
        batch);
  }

  void fail_request(const Inference& inference, const std::exception& error) const {
    const StatusError status_error = status_error_for(error);
    answer(inference, error_reply(status_error.status, status_error.what()), *found_.record);
  }

  void try_later(std::span<Inference> batch) {
    std::vector<Inference> again;
    for (Inference& each : batch) {
      if (++each.retries <= 20) {
        again.push_back(std::move(each));
      } else {
        fail_request(
            each,
            StatusError(kUnavailable,
                        "The model's file keeps changing, or its workers keep ending. Try again."));
      }
    }
    queues_.put_back(std::move(again), -1);
  }

  void run(std::span<Inference> batch, std::span<const Tensors> inputs) {
    const auto start = ServerClock::now();
    std::vector<TensorsByName> outputs;
    try {
      outputs = run_joined(model_, {inputs.begin(), inputs.end()}, runner_);
    } catch (const WritesToItself&) {
      model_.is_batched = false;
      if (model_.signature.shared_state) {
        model_.needs_affinity = true;
        try_later(batch);
      } else if (batch.size() > 1) {
        run_one_by_one(batch, inputs);
      } else {
        fail_request(batch[0],
                     StatusError(kUnavailable, "The model cannot be served: ", kStateIsNotShared));
      }
    } catch (const FileHasChanged&) {
      try_later(batch);
    } catch (const NoWorker&) {
      try_later(batch);
    } catch (const std::exception& error) {
      batch.size() == 1 ? fail_request(batch[0], error) : run_one_by_one(batch, inputs);
    }
    if (outputs.empty()) return;
    found_.record->count([&](ModelStatistics& statistics) {
      int64_t rows = 0;
      for (const Inference& each : batch) {
        rows += model_.is_batched ? std::max<int64_t>(1, rows_of(each.request.inputs)) : 1;
        statistics.queue.add(start - each.call->arrival);
      }
      statistics.add_execution(rows, std::ssize(batch), ServerClock::now() - start);
    });
    for (size_t i = 0; i < batch.size(); ++i) {
      try {
        answer(
            batch[i],
            encode_reply(batch[i].request, found_.record->name, found_.record->version, outputs[i]),
            *found_.record);
      } catch (const std::exception& error) {
        fail_request(batch[i], error);
      }
    }
  }

  // So that a request that fails harms no other.
  void run_one_by_one(std::span<Inference> batch, std::span<const Tensors> inputs) {
    for (size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].is_given_up() || !model_.obstacle().empty()) {
        try_later(batch.subspan(i, 1));
      } else {
        run(batch.subspan(i, 1), inputs.subspan(i, 1));
      }
    }
  }

  int runner_;
  Queues& queues_;
  Repository::Found found_;
  ServedModel& model_;
};

}  // namespace

StatusError given_up() {
  return StatusError(kUnavailable,
                     "The request was dropped: its deadline has passed, or its client has left.");
}

void refuse(const Inference& inference, const StatusError& status_error, Repository& repository) {
  try {
    answer(inference, error_reply(status_error.status, status_error.what()),
           *repository.versions(inference.key.first, inference.key.second)[0]);
  } catch (const StatusError& missing) {
    inference.call->answer(error_reply(missing.status, missing.what()));
  }
}

void run_requests(int runner, Queues& queues, Repository& repository, WorkerPool* worker_pool,
                  const std::stop_token& stop) {
  at::init_num_threads();
  while (std::optional<Inference> first = queues.take(runner, stop)) {
    std::optional<BatchRun> batch_run;
    try {
      if (first->is_given_up()) throw given_up();
      batch_run.emplace(runner, queues, repository.find(first->key.first, first->key.second));
    } catch (const std::exception& error) {
      refuse(*first, status_error_for(error), repository);
    }
    if (batch_run) batch_run->take(std::move(*first));
    batch_run.reset();
    if (worker_pool != nullptr) worker_pool->wait_for_worker(runner, stop);
  }
}

}  // namespace torchrig::detail
