#pragma once

#include "torchrig/pool/executor.h"
#include "torchrig/server/http/connections.h"
#include "torchrig/server/scheduling/request.h"

namespace torchrig::detail {

/// Reading or writing more than this would hold up the other connections.
constexpr int64_t kQuickBody = 128 << 10;

inline HttpReply reply_or_error(const std::function<HttpReply()>& make) {
  try {
    return make();
  } catch (const StatusError& error) {
    return error_reply(error);
  } catch (const std::exception& error) {
    return error_reply(500, reason_for_clients(error));
  }
}

/// Answers an HTTP call with a model's outputs, in some protocol.
class CallResponder : public Responder {
 public:
  struct Protocol {
    /// Throws a StatusError where `encode` would.
    std::function<int64_t(const TensorsByName& outputs)> most_bytes;
    std::function<HttpReply(const std::string& version, const TensorsByName& outputs)> encode;
  };

  CallResponder(std::shared_ptr<HttpCall> call, Protocol protocol, int64_t most_bytes,
                Executor& encoder)
      : call_(std::move(call)),
        protocol_(std::move(protocol)),
        most_bytes_(most_bytes),
        encoder_(encoder) {}

  bool is_given_up() const override { return call_->is_given_up(); }
  bool start() override { return !is_given_up() && call_->advance_to(HttpCall::Stage::Running); }

  void require_room(const TensorsByName& outputs) const override { bytes_for(outputs); }

  void accept(const TensorsByName& outputs) override {
    bytes_ = bytes_for(outputs);
    call_->reserve_for_answer(bytes_);
    if (is_given_up() || !call_->advance_to(HttpCall::Stage::Promised)) throw given_up();
  }

  void succeed(const std::string& version, TensorsByName outputs) override {
    auto encode = [own = std::move(protocol_.encode), version, outputs = std::move(outputs)] {
      return reply_or_error([&] { return own(version, outputs); });
    };
    if (bytes_ <= kQuickBody) return call_->answer_with(std::move(encode));
    encoder_.run(this, false,
                 [call = call_, encode = std::move(encode)] { call->answer(encode()); });
  }

  void fail(const StatusError& error) override { call_->answer(error_reply(error)); }

 private:
  int64_t bytes_for(const TensorsByName& outputs) const {
    const int64_t bytes = protocol_.most_bytes(outputs);
    if (bytes > most_bytes_) throw answer_too_large(bytes, most_bytes_);
    return bytes;
  }

  std::shared_ptr<HttpCall> call_;
  Protocol protocol_;
  int64_t most_bytes_;
  Executor& encoder_;
  int64_t bytes_ = 0;
};

}  // namespace torchrig::detail
