#include "torchrig/core/node_scopes.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

namespace torchrig::detail {
namespace {

// Nothing tells when a graph has gone. Past this many spans the oldest are merged, which gives the
// scope to more nodes than asked for it, but never to fewer.
constexpr size_t kMostSpans = 1024;

// The nodes that one thread made for one owner, as ascending spans of their numbers.
struct ScopedNodes {
  std::weak_ptr<void> owner;
  uint64_t thread;
  ScopeMaker make;
  std::deque<std::pair<uint64_t, uint64_t>> spans = {};

  void add(uint64_t first, uint64_t end) {
    for (; !spans.empty() && spans.back().second >= first; spans.pop_back())
      first = std::min(first, spans.back().first);
    spans.emplace_back(first, end);
    if (spans.size() <= kMostSpans) return;
    spans[1].first = spans[0].first;
    spans.pop_front();
  }

  bool has(const at::RecordFunction& node) const {
    const auto number = static_cast<uint64_t>(node.seqNr());
    const auto span = std::ranges::upper_bound(spans, number, {}, [](auto& s) { return s.second; });
    return node.forwardThreadId() == thread && span != spans.end() && span->first <= number;
  }
};

struct NodeScopeTable {
  std::mutex mutex;
  std::vector<ScopedNodes> entries;
};

NodeScopeTable& node_scope_table() {
  static auto& table = *new NodeScopeTable;
  return table;
}

// Lives while one node runs.
struct OpenScopes : at::ObserverContext {
  ~OpenScopes() override {
    while (!scopes.empty()) scopes.pop_back();
  }
  std::vector<std::shared_ptr<void>> scopes;
};

std::unique_ptr<at::ObserverContext> open_scopes(const at::RecordFunction& node) {
  auto open = std::make_unique<OpenScopes>();
  const std::scoped_lock lock(node_scope_table().mutex);
  for (const ScopedNodes& entry : node_scope_table().entries) {
    if (auto owner = entry.has(node) ? entry.owner.lock() : nullptr) {
      open->scopes.push_back(std::move(owner));
      open->scopes.push_back(entry.make());
    }
  }
  return open;
}

}  // namespace

uint64_t next_node_number() {
  return at::sequence_number::peek();
}

void scope_nodes_since(uint64_t first, const std::shared_ptr<void>& owner, const ScopeMaker& make) {
  if (first == next_node_number()) return;
  // The profiler's callbacks are the only ones that LibTorch calls around every node.
  [[maybe_unused]] static const auto callback = at::addGlobalCallback(
      at::RecordFunctionCallback(&open_scopes).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  const uint64_t thread = at::RecordFunction::currentThreadId();
  const std::scoped_lock lock(node_scope_table().mutex);
  auto& entries = node_scope_table().entries;
  std::erase_if(entries, [](const ScopedNodes& entry) { return entry.owner.expired(); });
  auto found = std::ranges::find_if(entries, [&](const ScopedNodes& entry) {
    return entry.thread == thread && entry.owner.lock() == owner;
  });
  if (found == entries.end()) found = entries.insert(found, ScopedNodes{owner, thread, make});
  found->add(first, next_node_number());
}

}  // namespace torchrig::detail
