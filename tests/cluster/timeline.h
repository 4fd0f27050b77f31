#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <vector>

#include "base/error.h"
#include "base/random.h"

namespace lockstep::test {

// A simulation's only source of time and of chance.
class Timeline {
 public:
  explicit Timeline(uint64_t seed) : seed_(mix_bits(seed)) {}

  double now() const { return now_; }

  // Events of the same time keep their order.
  void after(double seconds, std::function<void()> action) {
    events_.push_back({now_ + seconds, ++added_, std::move(action)});
    std::ranges::push_heap(events_, later);
  }

  void run_next() {
    std::ranges::pop_heap(events_, later);
    const Event event = std::move(events_.back());
    events_.pop_back();
    now_ = event.time;
    event.action();
  }

  double real(double low, double high) { return low + (high - low) * random_unit(seed_, ++draws_); }
  int below(int64_t count) { return static_cast<int>(random_bits(seed_, ++draws_) % count); }
  bool chance(double probability) { return real(0, 1) < probability; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

 private:
  struct Event {
    double time = 0;
    uint64_t order = 0;
    std::function<void()> action;
  };

  static bool later(const Event& one, const Event& other) {
    return one.time != other.time ? one.time > other.time : one.order > other.order;
  }

  uint64_t seed_;
  uint64_t draws_ = 0;
  uint64_t added_ = 0;
  double now_ = 0;
  std::vector<Event> events_;
};

// Not an Error, so that no handler of the product's can swallow it.
struct Violation {
  std::string what;
};

template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) throw Violation{fmt::format(format, std::forward<Args>(args)...)};
}

}  // namespace lockstep::test
