#include "torchrig/server/server.h"

#include "torchrig/pool/script_state.h"
#include "torchrig/server/index_check.h"
#include "torchrig/server/script_writes.h"
#include "torchrig/server/service.h"
#include "torchrig/server/write_watch.h"

namespace torchrig {
namespace {

class FunctionModel : public detail::ServedModel {
 public:
  using Forward = std::function<c10::IValue(const detail::Tensors&)>;

  FunctionModel(Forward forward, const ServedSignature& own_signature,
                std::optional<detail::HandleCore> handle)
      : forward_(std::move(forward)), handle_(std::move(handle)) {
    detail::require_servable(own_signature);
    platform = "pytorch_libtorch";
    signature = own_signature;
    needs_affinity = true;
    keeps_affinity = false;
    is_batched = signature.max_batch > 1 && !signature.shared_state;
    if (!handle_ || signature.shared_state) return;
    const detail::ModuleTree& tree = entry_of(*handle_)->model.weights->tree();
    if (detail::changes_attributes(tree.nodes[0].module))
      detail::fail("The module cannot be served: ", detail::kStateIsNotShared);
    watch_ = detail::WriteWatch(detail::persistent_tensors(tree));
  }

  detail::TensorsByName run(const detail::Tensors& inputs, int /*runner*/,
                            size_t /*requests*/) override {
    const c10::InferenceMode inference;
    detail::Tensors placed;
    for (const at::Tensor& input : inputs)
      placed.push_back(handle_ ? input.to(entry_of(*handle_)->pool->options.device) : input);
    try {
      const auto call = [&] { return detail::outputs_in(forward_(placed)); };
      return detail::named_as(signature.outputs, watch_.run(call, nullptr));
    } catch (const std::exception&) {
      throw;
    } catch (...) {
      throw Error("it threw something that is no std::exception.");
    }
  }

  PoolStats pool_stats() const override { return handle_ ? handle_->stats() : PoolStats(); }

 private:
  Forward forward_;
  std::optional<detail::HandleCore> handle_;
  detail::WriteWatch watch_;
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
