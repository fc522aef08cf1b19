#include "torchrig/c_api/optimizer.h"

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "torchrig/c_api/options.h"
#include "torchrig/module/parameters.h"

namespace torchrig::c_api {
namespace {

using StockPtr = std::unique_ptr<torch::optim::Optimizer>;

StockPtr make_sgd(const std::vector<at::Tensor>& trainable, Options& given) {
  torch::optim::SGDOptions chosen(/*lr=*/1e-3);
  given.read("lr", chosen.lr());
  given.read("weight_decay", chosen.weight_decay());
  given.read("momentum", chosen.momentum());
  given.read("dampening", chosen.dampening());
  given.read("nesterov", chosen.nesterov());
  return std::make_unique<torch::optim::SGD>(trainable, chosen);
}

template <typename Adam, typename AdamOptions>
StockPtr make_adam(const std::vector<at::Tensor>& trainable, Options& given) {
  AdamOptions chosen;
  given.read("lr", chosen.lr());
  given.read("weight_decay", chosen.weight_decay());
  given.read("betas", chosen.betas());
  given.read("eps", chosen.eps());
  given.read("amsgrad", chosen.amsgrad());
  return std::make_unique<Adam>(trainable, chosen);
}

StockPtr make_stock(const std::string& name, const std::vector<at::Tensor>& trainable,
                    Options& given) {
  namespace optim = torch::optim;
  if (name == "sgd") return make_sgd(trainable, given);
  if (name == "adam") return make_adam<optim::Adam, optim::AdamOptions>(trainable, given);
  if (name == "adamw") return make_adam<optim::AdamW, optim::AdamWOptions>(trainable, given);
  fail("There is no optimizer ", quote(name), ". Use sgd, adam or adamw.");
}

}  // namespace
}  // namespace torchrig::c_api

using namespace torchrig::c_api;

torchrig_status torchrig_optimizer_create(torchrig_model* model, const char* name,
                                          const char* options, torchrig_optimizer** optimizer) {
  return guarded(__func__, [&] {
    torchrig_optimizer*& made = result(optimizer, "optimizer");
    const std::shared_ptr<Model>& own = checked(model, "model").shared;
    own->require_unfrozen();
    const auto trainable = torchrig::parameters(own->net, torchrig::Only::Trainable);
    if (trainable.empty())
      fail(
          "The model has no trainable parameter. Mark one with "
          "torchrig_tensor_set_requires_grad().");
    Options given(options);
    auto stock = make_stock(torchrig::detail::lower_case(required(name, "name")), trainable, given);
    double max_grad_norm = 0;
    given.read("max_grad_norm", max_grad_norm);
    given.require_no_others();
    made =
        new torchrig_optimizer{{}, std::make_shared<Stepper>(own, std::move(stock), max_grad_norm)};
    own->has_had_optimizer = true;
  });
}

torchrig_status torchrig_optimizer_zero_grad(torchrig_optimizer* optimizer) {
  return guarded(__func__, [&] { checked(optimizer, "optimizer").shared->optimizer.zero_grad(); });
}

torchrig_status torchrig_optimizer_step(torchrig_optimizer* optimizer) {
  return guarded(__func__, [&] {
    Stepper& own = *checked(optimizer, "optimizer").shared;
    own.model->require_unfrozen();
    if (own.max_grad_norm > 0) own.optimizer.clip_grad_norm(own.max_grad_norm);
    own.optimizer.step();
  });
}

torchrig_status torchrig_optimizer_set_lr(torchrig_optimizer* optimizer, double lr) {
  return guarded(__func__, [&] {
    const Stepper& own = *checked(optimizer, "optimizer").shared;
    if (!std::isfinite(lr) || lr < 0) fail("`lr` is ", lr, ". Give a number from 0.");
    for (auto& group : own.optimizer.param_groups()) group.options().set_lr(lr);
  });
}

torchrig_status torchrig_optimizer_free(torchrig_optimizer* optimizer) {
  return free_handle(__func__, optimizer, "optimizer");
}
