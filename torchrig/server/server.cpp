#include "torchrig/server/server.h"

#include "torchrig/pool/script_state.h"
#include "torchrig/server/backends/index_check.h"
#include "torchrig/server/backends/script_writes.h"
#include "torchrig/server/backends/write_watch.h"
#include "torchrig/server/service.h"

namespace torchrig {
namespace {

class FunctionModel : public detail::ServedModel {
 public:
  using Forward = std::function<c10::IValue(const detail::Tensors&)>;

  FunctionModel(Forward forward, const ServedSignature& signature,
                std::optional<detail::HandleCore> handle)
      : forward_(std::move(forward)), handle_(std::move(handle)) {
    detail::require_servable(signature);
    platform = "pytorch_libtorch";
    is_exclusive = true;
    shares_state = signature.shared_state;
    if (shares_state) sequencing = Sequencing::Ignored;
    detail::ServedMethod& only = methods.emplace_back();
    only.name = main_method;
    only.binding = detail::Binding::of(signature);
    only.outputs = signature.outputs;
    only.max_batch = signature.max_batch;
    only.is_batched = signature.max_batch > 1 && !shares_state;
    if (!handle_ || shares_state) return;
    const detail::ModuleTree& tree = entry_of(*handle_)->model.weights->tree();
    if (detail::changes_attributes(tree.nodes[0].module))
      detail::fail("The module cannot be served: ", detail::kStateIsNotShared);
    watch_ = detail::WriteWatch(detail::persistent_tensors(tree));
  }

  detail::Outcome run(const detail::Invocation& call) override {
    const std::scoped_lock lock(running_);
    const c10::InferenceMode inference;
    const auto start = detail::ServerClock::now();
    detail::Tensors placed;
    for (const auto& [name, input] : call.inputs)
      placed.push_back(handle_ ? input.to(entry_of(*handle_)->pool->options.device) : input);
    try {
      auto outputs = watch_.run([&] { return detail::outputs_in(forward_(placed)); }, nullptr);
      // They go by position, whatever their names.
      for (auto& output : outputs) output.first.clear();
      return {std::move(outputs), {}, detail::ServerClock::now() - start};
    } catch (const std::exception&) {
      throw;
    } catch (...) {
      throw Error("it threw something that is no std::exception.");
    }
  }

  detail::ResidencyStatistics residency() const override {
    if (!handle_) return {};
    const PoolStats stats = handle_->stats();
    return {stats.loads, stats.evictions, 0, stats.bytes_in_use, handle_->is_resident()};
  }

 private:
  Forward forward_;
  std::optional<detail::HandleCore> handle_;
  detail::WriteWatch watch_;
  std::mutex running_;
};

}  // namespace

Server::Server(const ServerOptions& options)
    : service_(std::make_unique<detail::Service>(options, std::nullopt)) {}

Server::~Server() = default;

c10::IValue Server::with_indices_checked(const detail::HandleCore& model,
                                         const std::function<c10::IValue()>& call) {
  const detail::IndexCheck indices(entry_of(model)->pool->options.device);
  return call();
}

void Server::add_function(const std::string& name, Function function,
                          const ServedSignature& signature) {
  if (!function) detail::fail("The function for ", detail::quote(name), " is empty.");
  service_->repository().add(
      name, std::make_shared<FunctionModel>(std::move(function), signature, std::nullopt));
}

void Server::add_pooled(const std::string& name, FunctionModel::Forward forward,
                        const ServedSignature& signature, const detail::HandleCore& model) {
  service_->watch(entry_of(model)->pool->options.device);
  service_->repository().add(name,
                             std::make_shared<FunctionModel>(std::move(forward), signature, model));
}

void Server::remove(const std::string& name) {
  service_->repository().remove(name);
}

int Server::port() const {
  return service_->http().port();
}

}  // namespace torchrig
