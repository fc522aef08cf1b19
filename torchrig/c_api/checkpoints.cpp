#include "torchrig/checkpoint/checkpoints.h"

#include "torchrig/c_api/optimizer.h"
#include "torchrig/c_api/options.h"
#include "torchrig/core/tensors.h"

struct torchrig_checkpoints : torchrig::c_api::Handle<0x74706b632e6772> {
  static constexpr const char* kTypeName = "torchrig_checkpoints";
  std::shared_ptr<torchrig::c_api::Model> model;
  std::shared_ptr<torchrig::c_api::Stepper> stepper;
  int64_t step = 0;
  bool is_in_background = false;
  std::unique_ptr<torchrig::Checkpoints> run;
};

using namespace torchrig::c_api;

torchrig_status torchrig_checkpoints_open(const char* folder, torchrig_model* model,
                                          torchrig_optimizer* optimizer, const char* options,
                                          torchrig_checkpoints** checkpoints) {
  return guarded(__func__, [&] {
    torchrig_checkpoints*& made = result(checkpoints, "checkpoints");
    const std::filesystem::path path = required(folder, "folder");
    auto own = std::make_unique<torchrig_checkpoints>();
    own->model = checked(model, "model").shared;
    if (optimizer != nullptr) own->stepper = checked(optimizer, "optimizer").shared;
    if (own->stepper && own->stepper->model != own->model)
      fail("`optimizer` was made for another model. Give the model that it trains.");
    torchrig::CheckpointOptions chosen;
    Options given(options);
    given.read("keep", chosen.keep);
    given.read("background", chosen.background);
    given.read("share_unchanged", chosen.share_unchanged);
    given.require_no_others();
    own->is_in_background = chosen.background;

    own->run = own->stepper
                   ? std::make_unique<torchrig::Checkpoints>(path, chosen, own->model->net,
                                                             own->stepper->optimizer)
                   : std::make_unique<torchrig::Checkpoints>(path, chosen, own->model->net);
    own->run->track("step", own->step);
    made = own.release();
  });
}

torchrig_status torchrig_checkpoints_track(torchrig_checkpoints* checkpoints, const char* name,
                                           torchrig_tensor* tensor) {
  return guarded(__func__, [&] {
    torchrig::Checkpoints& run = *checked(checkpoints, "checkpoints").run;
    const std::string key = required(name, "name");
    const at::Tensor own = checked(tensor, "tensor").value.detach();
    // A tracked at::Tensor of other sizes would get new memory, which the caller could not see.
    const auto restore = [key, own](const c10::IValue& value) {
      const at::Tensor saved = value.isTensor() ? value.toTensor() : at::Tensor();
      if (!saved.defined() || saved.sizes() != own.sizes() || saved.dtype() != own.dtype())
        torchrig::detail::fail_as(
            torchrig::Error::Kind::File, "The checkpoint's ", quote(key), " is not ",
            torchrig::detail::dtype_name(own.scalar_type()), ' ', own.sizes(),
            ", as the tracked tensor is. Track one like the saved one, or use another folder.");
      own.copy_(saved);
    };
    run.track(key, [own] { return own; }, restore);
  });
}

torchrig_status torchrig_checkpoints_save(torchrig_checkpoints* checkpoints, int64_t step) {
  return guarded(__func__, [&] {
    checked(checkpoints, "checkpoints").step = step;
    checkpoints->run->save();
  });
}

torchrig_status torchrig_checkpoints_resume(torchrig_checkpoints* checkpoints, int64_t* step) {
  return guarded(__func__, [&] {
    int64_t& found = result(step, "step");
    checked(checkpoints, "checkpoints").model->require_unfrozen();
    if (checkpoints->run->resume()) found = checkpoints->step;
  });
}

torchrig_status torchrig_checkpoints_free(torchrig_checkpoints* checkpoints) {
  return guarded(__func__, [&] {
    if (checkpoints == nullptr) return;
    const std::unique_ptr<torchrig_checkpoints> own(&checked(checkpoints, "checkpoints"));
    // Waiting is collective, so a rank that leaves after an error must not do so for nothing.
    if (own->is_in_background) own->run->wait();
  });
}
