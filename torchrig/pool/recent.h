#pragma once

#include <list>
#include <unordered_map>

namespace torchrig::detail {

/// Some items, the least recently touched first. Each change takes constant time.
template <typename Item>
class Recent {
 public:
  void touch(Item* item) {
    erase(item);
    places_[item] = items_.insert(items_.end(), item);
  }
  void erase(Item* item) {
    if (const auto place = places_.extract(item)) items_.erase(place.mapped());
  }

  size_t size() const { return items_.size(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::list<Item*> items_;
  std::unordered_map<Item*, typename std::list<Item*>::iterator> places_;
};

}  // namespace torchrig::detail
