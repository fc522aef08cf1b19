#include <torch/torch.h>
#include <torchrig/torchrig.h>
namespace rig = torchrig;
namespace nn = torch::nn;

int main() {
  rig::World world;                  // Joins the launcher's job; alone, a world of one.
  rig::improve_reproducibility(42);  // All ranks make the same data.
  const auto x = torch::randn({512, 8});
  auto loader = rig::make_loader(x, x.argmax(1), {.batch_size = 32, .shuffle = true});
  rig::improve_reproducibility(43, {.per_rank = true});  // Each has its own noise from here.

  nn::Sequential net(nn::Linear(8, 64), nn::BatchNorm1d(64), nn::ReLU(), nn::Linear(64, 8));
  rig::move_to(net, world.device());
  auto model = rig::make_ddp(net);
  torch::optim::AdamW adamw(net->parameters(), 1e-2);
  rig::Optimizer optimizer(adamw);

  rig::Checkpoints checkpoints("runs/quickstart", net, optimizer, loader);
  checkpoints.resume();
  while (loader.epoch() < 10) {
    for (auto& batch : loader) {
      optimizer.zero_grad();
      auto loss = nn::functional::cross_entropy(model(batch.data), batch.target);
      optimizer.scale_loss(loss).backward();
      optimizer.step();
    }
    checkpoints.save();
  }
  rig::rank_zero_print("trained on ", world.size(), " ranks");
}
