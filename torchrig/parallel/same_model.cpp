#include "torchrig/parallel/same_model.h"

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"

namespace torchrig::detail {
namespace {

std::string describe_layout(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return concat(" as ", tensor.layout());
  return tensor.is_contiguous() ? "" : concat(" with strides ", tensor.strides());
}

// One line for each parameter, and then for each buffer.
std::string describe_model(const ModuleTree& tree) {
  std::string text;
  for (const bool parameters : {true, false}) {
    for (const auto& slot : tree.slots) {
      if (slot.is_parameter != parameters) continue;
      const at::Tensor& t = slot.tensor;
      const auto& first = tree.slots[slot.first];
      text += concat(parameters ? "the parameter " : "the buffer ", quote(slot.name), ' ',
                     t.sizes(), " of ", dtype_name(t.scalar_type()), " on ", t.device().type(),
                     describe_layout(t), parameters && !t.requires_grad() ? ", frozen" : "",
                     &first != &slot ? ", tied to " + quote(first.name) : "", '\n');
    }
    text += parameters ? "no further parameter\n" : "no further buffer\n";
  }
  return text;
}

}  // namespace

void require_same_model(Team& team, const ModuleTree& tree, const char* caller,
                        const std::string& options) {
  const std::string own = describe_model(tree) + options + '\n';
  const auto hashes = team.gather_text(caller, std::to_string(std::hash<std::string>()(own)));
  const auto odd =
      std::ranges::find_if(hashes, [&](const auto& hash) { return hash != hashes[0]; });
  if (odd == hashes.end()) return;
  const auto rank = odd - hashes.begin();
  const auto texts = team.gather_text(caller, team.rank() == 0 || team.rank() == rank ? own : "");
  std::istringstream first(texts[0]);
  std::istringstream second(texts[rank]);
  std::string expected;
  std::string found;
  while (std::getline(first, expected) && std::getline(second, found) && expected == found) {
  }
  fail("The ranks' models differ: where rank ", team.world_ranks()[0], " has ", expected, ", rank ",
       team.world_ranks()[rank], " has ", found, ". Build the same model on all ranks.");
}

}  // namespace torchrig::detail
