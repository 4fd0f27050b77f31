#pragma once

#include <cstddef>
#include <initializer_list>
#include <span>
#include <utility>
#include <variant>
#include <vector>

namespace lockstep {

// A sequence that allocates nothing for its first item.
template <class T>
class SmallVector {
 public:
  SmallVector() = default;
  SmallVector(std::initializer_list<T> items) : items_(std::vector<T>(items)) {}
  explicit SmallVector(std::vector<T> items) : items_(std::move(items)) {}

  std::span<T> span() { return span_of<T>(items_); }
  std::span<const T> span() const { return span_of<const T>(items_); }
  T* begin() { return span().data(); }
  T* end() { return begin() + size(); }
  const T* begin() const { return span().data(); }
  const T* end() const { return begin() + size(); }
  size_t size() const { return span().size(); }
  bool empty() const { return span().empty(); }
  const T& operator[](size_t index) const { return span()[index]; }

  void clear() { items_ = {}; }
  T& emplace_back(T item = {}) {
    if (empty()) return items_.template emplace<T>(std::move(item));
    if (T* only = std::get_if<T>(&items_)) {
      std::vector<T> several;
      several.push_back(std::move(*only));
      items_ = std::move(several);
    }
    return std::get<std::vector<T>>(items_).emplace_back(std::move(item));
  }

 private:
  template <class Item, class Items>
  static std::span<Item> span_of(Items& items) {
    if (Item* only = std::get_if<T>(&items)) return {only, 1};
    return *std::get_if<std::vector<T>>(&items);
  }

  std::variant<std::vector<T>, T> items_;
};

}  // namespace lockstep
