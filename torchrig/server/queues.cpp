#include "torchrig/server/queues.h"

namespace torchrig::detail {

Queues::Queue& Queues::queue_for(const Inference::Key& key) {
  const auto [entry, is_new] = by_key_.try_emplace(key);
  if (is_new) entry->second = turns_.insert(turns_.end(), {key});
  return *entry->second;
}

void Queues::drop_if_empty(std::list<Queue>::iterator queue) {
  if (!queue->waiting.empty()) return;
  by_key_.erase(queue->key);
  turns_.erase(queue);
}

std::vector<Inference> Queues::add(Inference inference) {
  std::vector<Inference> refused;
  std::unique_lock lock(mutex_);
  Queue& queue = queue_for(inference.key);
  if (queue.waiting.size() >= most_) {
    std::erase_if(queue.waiting, [&](Inference& old) {
      const bool goes = old.is_given_up();
      if (goes) refused.push_back(std::move(old));
      return goes;
    });
  }
  if (queue.waiting.size() >= most_) {
    refused.push_back(std::move(inference));
    return refused;
  }
  queue.waiting.push_back(std::move(inference));
  const bool is_for_any = queue.runner < 0;
  lock.unlock();
  is_for_any ? changed_.notify_one() : changed_.notify_all();
  return refused;
}

void Queues::put_back(std::vector<Inference> inferences, int runner) {
  if (inferences.empty()) return;
  const std::scoped_lock lock(mutex_);
  Queue& queue = queue_for(inferences[0].key);
  queue.waiting.insert(queue.waiting.begin(), std::move_iterator(inferences.begin()),
                       std::move_iterator(inferences.end()));
  queue.runner = runner;
  changed_.notify_all();
}

std::optional<Inference> Queues::take(int runner, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  auto queue = turns_.end();
  changed_.wait(lock, stop, [&] {
    queue = std::ranges::find_if(
        turns_, [&](const Queue& each) { return each.runner < 0 || each.runner == runner; });
    return queue != turns_.end();
  });
  if (stop.stop_requested()) return {};
  Inference first = std::move(queue->waiting.front());
  queue->waiting.pop_front();
  turns_.splice(turns_.end(), turns_, queue);
  drop_if_empty(queue);
  return first;
}

void Queues::take_more(const Inference::Key& key,
                       const std::function<bool(const Inference&)>& wanted,
                       std::vector<Inference>& taken) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return;
  std::erase_if(found->second->waiting, [&](Inference& each) {
    const bool goes = wanted(each);
    if (goes) taken.push_back(std::move(each));
    return goes;
  });
  drop_if_empty(found->second);
}

}  // namespace torchrig::detail
