#include "torchrig/server/scheduling/text_jobs.h"

#include <cmath>
#include <numeric>

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "torchrig/server/scheduling/runner.h"
#include "torchrig/text/framing.h"

namespace torchrig::detail {
namespace {

constexpr size_t kBytesInOneTurn = 32 << 10;
constexpr int64_t kTokensInPart = 256;
constexpr int64_t kMostTokensWaiting = 2048;
constexpr int kMostRestarts = 20;

void require_task(const TextModel& model, const TextRequest& text, const std::string& name) {
  constexpr std::array kRoutes{"/v1/embeddings", "/v1/rerank", "/v1/classify",
                               "/v2/models/NAME/infer"};
  const auto task = static_cast<size_t>(model.task);
  if (text.task && text.task != model.task)
    bad_key("model", "The task of ", quote(name), " is to ", kTextTaskNames[task],
            ". Ask for it at ", kRoutes[task], '.');
  if (text.dimensions > model.width)
    bad_key("dimensions", "The model has only ", model.width, " dimensions. Ask for no more.");
}

std::string prompt_for(const TextModel& model, const TextRequest& text) {
  if (!text.prompt_name) return model.default_prompt;
  std::vector<std::string> names;
  for (const auto& [name, prompt] : model.prompts) {
    if (name == text.prompt_name) return prompt;
    names.push_back(quote(name));
  }
  bad_key("prompt_name", "The model has no prompt ", quote(*text.prompt_name), ". It has ",
          names.empty() ? "none" : comma_list(names, 20), '.');
}

// The routes for a task answer in strict JSON.
void require_finite(const at::Tensor& output) {
  const at::Tensor floats = output.to(at::kFloat).contiguous();
  if (!std::ranges::all_of(std::span(floats.const_data_ptr<float>(), floats.numel()),
                           [](float value) { return std::isfinite(value); }))
    throw StatusError(Status::ModelFailed, "The model gave a number that is not finite.");
}

Encoding from_ids(const TextModel& model, const TextRequest& text, std::vector<int64_t> ids) {
  for (const int64_t id : ids) {
    if (id < 0 || id >= model.tokenizer.size())
      bad_key(text.key, "The token id ", id, " is not one of the model's, which end at ",
              model.tokenizer.size() - 1, ". Send the text itself.");
  }
  if (text.truncates && std::ssize(ids) > model.max_length) ids.resize(model.max_length);
  return {std::move(ids), {}};
}

Encoding encode_item(const TextModel& model, const TextRequest& text, size_t index,
                     const std::string& prompt) {
  const auto& [first, second, ids] = text.items[index];
  const EncodeOptions options{.max_length =
                                  text.truncates ? std::optional(model.max_length) : std::nullopt};
  Encoding row;
  try {
    row = !ids.empty() ? from_ids(model, text, ids)
                       : encode_texts(model.tokenizer, prompt + first, second, options);
  } catch (const Error& error) {
    bad_key(text.key, "At index ", index, ": ", error.what());
  }
  if (row.ids.empty())
    bad_key(text.key, "The text at index ", index, " has no tokens. Leave it out.");
  if (std::ssize(row.ids) > model.max_length) {
    throw StatusError(Status::InvalidArgument, "The text at index ", index, " has ", row.ids.size(),
                      " tokens, but the model takes ", model.max_length,
                      " at most. Shorten it, or ask for \"truncate\": true.")
        .about(text.key, "context_length_exceeded");
  }
  return row;
}

}  // namespace

// One try at a request, with one loading of its model.
class TextJobs::Job : public std::enable_shared_from_this<Job>, Immovable {
 public:
  Job(TextJobs& jobs, Request request, std::shared_ptr<TextRequest> text)
      : jobs_(jobs), request_(std::move(request)), text_(std::move(text)) {
    jobs.tickets_.withLock([&](auto& all) {
      ticket_ = all[request_.model].lock();
      if (!ticket_) all[request_.model] = ticket_ = std::make_shared<char>();
    });
  }

  // A job's first turn is short, and is its model's, so a model that is slow to load has one
  // thread. The later turns of all jobs have one thread too.
  void queue_reading() {
    const void* const owner = model_ ? static_cast<const void*>(&jobs_) : ticket_.get();
    jobs_.readers_.run(owner, false,
                       [job = shared_from_this()] { job->or_fail([&] { job->read(); }); });
  }

 private:
  // Some texts of about one length.
  struct Part {
    size_t first;
    size_t count = 0;
    int64_t tokens = 0;
    TensorsByName outputs = {};
  };

  class PartResponder : public Responder {
   public:
    PartResponder(std::shared_ptr<Job> job, Part& part) : job_(std::move(job)), part_(part) {}

    bool is_given_up() const override { return job_->is_over_ || job_->client().is_given_up(); }
    bool start() override { return !job_->is_over_ && job_->client().start(); }
    void accept(const TensorsByName& /*outputs*/) override {}
    void succeed(const std::string& /*version*/, TensorsByName outputs) override {
      job_->or_fail([&] { job_->receive(part_, std::move(outputs)); });
    }
    void fail(const StatusError& error) override { job_->fail(error); }

   private:
    std::shared_ptr<Job> job_;
    Part& part_;
  };

  Responder& client() const { return *request_.responder; }

  void or_fail(const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception& error) {
      fail(status_error_for(error));
    }
  }

  void fail(const StatusError& error) {
    if (is_over_.exchange(true)) return;
    if (error.status != Status::Conflict) return refuse(request_, error, jobs_.catalog_);
    Request again = request_;
    if (++again.retries <= kMostRestarts) return jobs_.start(std::move(again), text_);
    refuse(request_, StatusError(Status::Unavailable, "The model keeps changing. Try again."),
           jobs_.catalog_);
  }

  void find_model() {
    const Catalog::Found found = jobs_.catalog_.find(request_.model, request_.version);
    ServedModel& model = found.ready();
    if (!model.text || &model.method(request_.method) != &model.method(""))
      bad_key("model", "The model ", quote(request_.model),
              " takes no text. Make its folder with `torchrig export`, or send tensors.");
    require_task(*model.text, *text_, request_.model);
    prompt_ = prompt_for(*model.text, *text_);
    model_ = model.text;
    identity_ = model.identity;
    tally_ = found.tally;
    most_rows_ = model.method("").is_batched ? model.method("").max_batch : 1;
  }

  void read() {
    if (client().is_given_up()) throw given_up();
    const bool is_first_turn = !model_;
    if (is_first_turn) find_model();
    const size_t before = rows_.size();
    for (size_t bytes = 0; rows_.size() < text_->items.size();) {
      const TextRequest::Item& item = text_->items[rows_.size()];
      bytes += prompt_.size() + item.text.size() + (item.second ? item.second->size() : 0);
      if (bytes > kBytesInOneTurn && (is_first_turn || rows_.size() > before))
        return queue_reading();
      rows_.push_back(encode_item(*model_, *text_, rows_.size(), prompt_));
    }
    divide();
    send_parts();
  }

  void divide() {
    const auto length = [&](int64_t index) { return std::ssize(rows_[index].ids); };
    order_.resize(rows_.size());
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, {}, length);
    if (model_->task == TextTask::Generate && length(order_.front()) != length(order_.back()))
      bad_key(text_->key, "The texts have from ", length(order_.front()), " to ",
              length(order_.back()),
              " tokens, so their outputs make no tensor. Send one at a time.");
    for (size_t i = 0; i < order_.size(); ++i) {
      const int64_t own = length(order_[i]);
      const auto has_room = [&](const Part& part) {
        return std::cmp_less(part.count, most_rows_) && part.tokens + own <= kTokensInPart &&
               static_cast<double>((part.count + 1) * own) <=
                   model_->most_padding * static_cast<double>(part.tokens + own);
      };
      if (parts_.empty() || !has_room(parts_.back())) parts_.push_back({i});
      ++parts_.back().count;
      parts_.back().tokens += own;
    }
  }

  Request request_for(Part& part) {
    Request request = request_;
    request.part = {identity_, /*goes_on=*/part.first > 0, model_};
    std::vector<Encoding> rows;
    for (const int64_t index : std::span(order_).subspan(part.first, part.count)) {
      request.part->lengths.push_back(std::ssize(rows_[index].ids));
      rows.push_back(std::move(rows_[index]));
    }
    const TokenBatch batch = padded_batch(rows, {}, model_->pad_id.value_or(0));
    for (const std::string& name : model_->inputs) {
      request.inputs.emplace_back(name, name == "input_ids"        ? batch.input_ids
                                        : name == "attention_mask" ? batch.attention_mask
                                                                   : batch.token_type_ids);
    }
    request.retries = 0;
    request.responder = std::make_shared<PartResponder>(shared_from_this(), part);
    return request;
  }

  // A model's jobs share the room, and each may have one part waiting.
  bool may_add(const Part& part) const {
    const int64_t room = kMostTokensWaiting / ticket_.use_count();
    return tokens_waiting_ + part.tokens <= room &&
           std::cmp_less(sent_ - received_, room / kTokensInPart);
  }

  void send_parts() {
    while (!is_over_) {
      std::unique_lock lock(mutex_);
      if (sent_ == parts_.size() || (sent_ > received_ && !may_add(parts_[sent_]))) return;
      Part& part = parts_[sent_++];
      tokens_waiting_ += part.tokens;
      lock.unlock();
      for (const auto& [refused, error] : jobs_.scheduler_.add(request_for(part)))
        refuse(refused, error, jobs_.catalog_);
    }
  }

  void receive(Part& part, TensorsByName outputs) {
    std::unique_lock lock(mutex_);
    part.outputs = std::move(outputs);
    tokens_waiting_ -= part.tokens;
    const bool is_first = received_ == 0;
    const bool is_last = ++received_ == parts_.size();
    lock.unlock();
    if (is_last) return answer();
    if (is_first) require_room(part);
    send_parts();
  }

  // Before the outputs of all parts are kept.
  void require_room(const Part& part) const {
    TensorsByName whole = part.outputs;
    for (auto& [name, tensor] : whole) {
      at::DimVector sizes(rows_of_output(name, tensor, part).sizes());
      sizes[0] = std::ssize(order_);
      tensor = tensor.slice(0, 0, 1).expand(sizes);
    }
    client().require_room(whole);
  }

  static at::Tensor rows_of_output(const std::string& name, const at::Tensor& tensor,
                                   const Part& part) {
    if (tensor.dim() == 0 || std::cmp_not_equal(tensor.size(0), part.count))
      throw StatusError(Status::ModelFailed, "The output ", quote(name),
                        " has no row for each text.");
    return tensor;
  }

  void answer() {
    TensorsByName all = parts_[0].outputs;
    for (size_t i = 0; order_.size() > 1 && i < all.size(); ++i) {
      Tensors pieces;
      for (const Part& part : parts_)
        pieces.push_back(rows_of_output(all[i].first, part.outputs.at(i).second, part));
      const at::Tensor sorted = at::cat(pieces);
      all[i].second = sorted.new_empty(sorted.sizes()).index_copy_(0, at::tensor(order_), sorted);
    }
    if (text_->task) require_finite(all.at(0).second);
    text_->model = model_;
    for (const Part& part : parts_) text_->tokens += part.tokens;
    client().accept(all);
    is_over_ = true;
    tally_->count([&](RequestStatistics& statistics) {
      statistics.add_answer(Status::Ok, request_.arrival);
      statistics.tokens += text_->tokens;
    });
    client().succeed(tally_->version, std::move(all));
  }

  TextJobs& jobs_;
  const Request request_;
  const std::shared_ptr<TextRequest> text_;
  std::shared_ptr<char> ticket_;
  std::atomic<bool> is_over_ = false;

  std::shared_ptr<const TextModel> model_;
  std::string identity_;
  std::shared_ptr<Tally> tally_;
  int64_t most_rows_ = 1;
  std::string prompt_;

  std::vector<Encoding> rows_;
  /// Of the rows, by length.
  std::vector<int64_t> order_;
  std::vector<Part> parts_;

  std::mutex mutex_;
  size_t sent_ = 0;
  size_t received_ = 0;
  int64_t tokens_waiting_ = 0;
};

void TextJobs::start(Request request, std::shared_ptr<TextRequest> text) {
  std::make_shared<Job>(*this, std::move(request), std::move(text))->queue_reading();
}

}  // namespace torchrig::detail
