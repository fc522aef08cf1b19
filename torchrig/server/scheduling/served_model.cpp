#include "torchrig/server/scheduling/served_model.h"

namespace torchrig::detail {

ServedMethod& ServedModel::method(const std::string& name) {
  const auto found =
      std::ranges::find(methods, name.empty() ? main_method : name, &ServedMethod::name);
  if (found == methods.end()) {
    std::vector<std::string> names;
    names.reserve(methods.size());
    for (const ServedMethod& each : methods) names.push_back(quote(each.name));
    throw StatusError(Status::NotFound, "The model has no method ",
                      quote(name.empty() ? main_method : name), ", but ", comma_list(names, 20),
                      ". Ask for one as NAME:METHOD.");
  }
  if (!found->problem.empty())
    throw StatusError(Status::Unavailable, "The method ", quote(found->name),
                      " cannot be served: ", found->problem);
  return *found;
}

ServedModel& Catalog::Found::ready() const {
  if (!model)
    throw StatusError(Status::Unavailable, "The model ", quote(tally->name),
                      " cannot be served: ", problem);
  return *model;
}

}  // namespace torchrig::detail
