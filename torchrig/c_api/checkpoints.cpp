#include "torchrig/checkpoint/checkpoints.h"

#include "torchrig/c_api/optimizer.h"
#include "torchrig/c_api/options.h"
#include "torchrig/comm/current.h"
#include "torchrig/core/tensors.h"

struct torchrig_checkpoints : torchrig::c_api::Handle<0x74706b632e6772> {
  static constexpr const char* kTypeName = "torchrig_checkpoints";
  std::shared_ptr<torchrig::c_api::Model> model;
  std::shared_ptr<torchrig::c_api::Stepper> stepper;
  int64_t step = 0;
  std::unique_ptr<torchrig::Checkpoints> run;
};

namespace torchrig::c_api {
namespace {

// A tracked at::Tensor would get new memory for other sizes, which the caller could not see, and on
// a new rank it would get rank 0's values.
void restore_tensor(const std::string& name, const c10::IValue& saved, const at::Tensor& own,
                    int64_t ranks) {
  const auto reject = [&](const auto&... parts) {
    detail::fail_as(Error::Kind::File, "The checkpoint's ", quote(name), parts...,
                    ", or use another folder.");
  };
  if (!saved.isTuple()) reject(" was not saved through C. Track it under another name");
  const auto [values, saved_ranks] = saved.to<std::tuple<at::Tensor, int64_t>>();
  if (saved_ranks != ranks)
    reject(" is each rank's own, and was saved by ", saved_ranks, " ranks, not ", ranks,
           ". Resume on as many, or without tracking it");
  if (values.sizes() != own.sizes() || values.dtype() != own.dtype())
    reject(" is not ", detail::dtype_name(own.scalar_type()), ' ', own.sizes(),
           ", as the tracked tensor is. Track one like the saved one");
  own.copy_(values);
}

}  // namespace
}  // namespace torchrig::c_api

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
    given.read("share_unchanged", chosen.share_unchanged);
    given.require_no_others();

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
    const auto world = torchrig::detail::team_or_world({}, "A checkpoint");
    const int64_t ranks = world ? world->size() : 1;
    run.track(
        key, [own, ranks] { return std::tuple(own, ranks); },
        [key, own, ranks](const c10::IValue& saved) { restore_tensor(key, saved, own, ranks); });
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
  return free_handle(__func__, checkpoints, "checkpoints");
}
