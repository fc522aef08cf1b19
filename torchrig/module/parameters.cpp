#include "torchrig/module/parameters.h"

#include <array>
#include <iomanip>
#include <unordered_set>

#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/module/overlap.h"
#include "torchrig/module/stock_layers.h"
#include "torchrig/module/tree.h"

namespace torchrig {
namespace {

std::vector<at::Tensor> select_parameters(const detail::ModuleTree& tree, Only only) {
  std::unordered_set<const void*> seen(tree.slots.size());
  std::vector<at::Tensor> result;
  for (const auto& slot : tree.slots) {
    const bool wanted = only == Only::All || slot.tensor.requires_grad() == (only != Only::Frozen);
    if (slot.is_parameter && wanted && seen.insert(slot.tensor.unsafeGetTensorImpl()).second) {
      result.push_back(slot.tensor);
    }
  }
  return result;
}

int64_t count_in(const detail::ModuleTree& tree, Only only) {
  if (only == Only::Frozen) return count_in(tree, Only::All) - count_in(tree, Only::Trainable);
  return detail::count_distinct_elements(select_parameters(tree, only));
}

using SummaryRow = std::array<std::string, 6>;

SummaryRow slot_row(const detail::ModuleTree& tree, const detail::ModuleTree::Slot& slot) {
  const at::Tensor& tensor = slot.tensor;
  std::vector<std::string> notes;
  if (!slot.is_parameter) notes.emplace_back("buffer");
  if (slot.is_parameter && !tensor.requires_grad()) notes.emplace_back("frozen");
  if (const auto& first = tree.slots[slot.first]; &first != &slot) {
    notes.push_back("tied to " + detail::escape(first.name));
  }
  if (detail::is_orphan(tree, slot)) notes.emplace_back("orphan: its layer uses another tensor");
  return {std::string(2 * tree.nodes[slot.node].depth + 2, ' ') + detail::escape(slot.key),
          detail::concat(tensor.sizes()),
          detail::dtype_name(tensor.scalar_type()),
          detail::format_count(tensor.numel()),
          detail::format_bytes(tensor.numel() * tensor.element_size()),
          detail::comma_list(notes)};
}

std::string align_rows(const std::vector<SummaryRow>& rows) {
  std::array<size_t, 6> widths{};
  for (const auto& row : rows) {
    for (size_t c = 0; c < row.size(); ++c) widths[c] = std::max(widths[c], row[c].size());
  }
  std::string table;
  for (const auto& row : rows) {
    std::string line;
    for (size_t c = 0; c < row.size(); ++c) {
      const std::string padding(widths[c] - row[c].size(), ' ');
      line += (c == 3 || c == 4 ? padding + row[c] : row[c] + padding) + "  ";
    }
    table += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return table;
}

}  // namespace

int64_t count_parameters(const ModuleView& module, Only only) {
  return count_in(detail::ModuleTree(module), only);
}

std::vector<at::Tensor> parameters(const ModuleView& module, Only only) {
  return select_parameters(detail::ModuleTree(module), only);
}

std::string summary(const ModuleView& module) {
  const detail::ModuleTree tree(module);
  std::vector<SummaryRow> rows{{"name", "shape", "dtype", "count", "bytes", "notes"}};
  int64_t bytes = 0;
  size_t next = 0;
  for (size_t n = 0; n < tree.nodes.size(); ++n) {
    const auto& node = tree.nodes[n];
    const std::string label = n == 0 ? "" : detail::escape(node.key) + ": ";
    rows.push_back({std::string(2 * node.depth, ' ') + label + node.module.type_name()});
    for (; next < tree.slots.size() && tree.slots[next].node == n; ++next) {
      const auto& slot = tree.slots[next];
      rows.push_back(slot_row(tree, slot));
      if (slot.first == next) bytes += slot.tensor.numel() * slot.tensor.element_size();
    }
  }
  const int64_t all = count_in(tree, Only::All);
  const int64_t trainable = count_in(tree, Only::Trainable);
  return detail::concat(align_rows(rows), detail::format_count(all), " parameters (",
                        detail::format_count(trainable), " trainable, ",
                        detail::format_count(all - trainable), " frozen), ",
                        detail::format_bytes(bytes), " with buffers\n");
}

}  // namespace torchrig
