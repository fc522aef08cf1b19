#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "torchrig/core/error.h"
#include "torchrig/pool/model_handle.h"
#include "torchrig/server/scheduling/signature.h"

namespace torchrig::detail {
class Service;
}  // namespace torchrig::detail

#pragma GCC visibility push(default)
namespace torchrig {

struct ServerOptions {
  /// Any other than a loopback address needs a token, or `allow_no_token`.
  std::string host = "127.0.0.1";
  /// With 0, the system chooses one.
  int port = 8000;
  /// If set, all requests but those for health need "Authorization: Bearer TOKEN".
  std::string token = {};
  /// How long a request may wait and run.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// How long a connection may be idle. It has as long again to send a request, and to take its
  /// answer.
  std::chrono::milliseconds idle_timeout = std::chrono::seconds(120);
  /// Requests that may wait for one model.
  int max_queue = 256;
  int max_connections = 10'000;
  int64_t max_body_bytes = 64 << 20;
  /// Threads that run models. Each model runs on one at a time.
  int threads = 1;
  /// Whether anyone who reaches an address other than loopback may use the server.
  bool allow_no_token = false;
};

/// Serves a program's own models over HTTP, in its process, by the Open Inference Protocol. It
/// listens from its construction on, and any thread may use it.
class Server : detail::Immovable {
 public:
  /// Takes tensors on the CPU, and gives them on any device, both in the signature's order. It runs
  /// in inference mode.
  using Function = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

  explicit Server(const ServerOptions& options = {});
  /// Stops listening, and first answers the requests that it has accepted.
  ~Server();

  /// Serves a Function under that name, in place of any that had it.
  template <typename Callable>
    requires(!std::derived_from<Callable, detail::HandleCore>)
  void add(const std::string& name, Callable function, const ServedSignature& signature) {
    add_function(name, std::move(function), signature);
  }

  /// Serves forward() of a pooled module. That takes one to four tensors, and returns a tensor, or
  /// a tuple or a vector of them. The pool's training gives way to its requests.
  template <typename Impl>
  void add(const std::string& name, const ModelHandle<Impl>& model,
           const ServedSignature& signature) {
    const auto forward = [model](const std::vector<at::Tensor>& inputs) {
      return model.run([&](Impl& module) {
        return with_indices_checked(model, [&] { return forward_with(module, inputs); });
      });
    };
    add_pooled(name, forward, signature, model);
  }

  void remove(const std::string& name);

  int port() const;

 private:
  template <typename Impl, typename... Taken>
  static c10::IValue forward_with(Impl& module, const std::vector<at::Tensor>& inputs,
                                  const Taken&... taken) {
    if constexpr (std::same_as<Impl, torch::jit::Module>) {
      return module.forward({inputs.begin(), inputs.end()});
    } else {
      if constexpr (requires { module.forward(taken...); }) {
        if (sizeof...(Taken) == inputs.size()) return module.forward(taken...);
      }
      if constexpr (sizeof...(Taken) < 4) {
        if (sizeof...(Taken) < inputs.size())
          return forward_with(module, inputs, taken..., inputs[sizeof...(Taken)]);
      }
      throw Error(
          "forward() does not take the signature's inputs. Serve a function that calls it.");
    }
  }

  static c10::IValue with_indices_checked(const detail::HandleCore& model,
                                          const std::function<c10::IValue()>& call);
  void add_function(const std::string& name, Function function, const ServedSignature& signature);
  void add_pooled(const std::string& name,
                  std::function<c10::IValue(const std::vector<at::Tensor>&)> forward,
                  const ServedSignature& signature, const detail::HandleCore& model);

  std::unique_ptr<detail::Service> service_;
};

}  // namespace torchrig
#pragma GCC visibility pop
