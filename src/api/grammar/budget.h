#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace lockstep::grammar {

// Its text, if any, says what was being worked on.
class OverBudget : public std::runtime_error {
 public:
  explicit OverBudget(const std::string& place = "") : std::runtime_error(place) {}
};

// Limits the processor time and the memory of some work on the calling thread. The work reports
// what it does in every loop whose length a client chooses, and is stopped there by OverBudget.
class Budget {
 public:
  // It also runs out once `*stop` is set.
  explicit Budget(double seconds, int64_t bytes = INT64_MAX,
                  const std::atomic<bool>* stop = nullptr);

  // A step is anything up to a microsecond or so. The clock is read every few thousand.
  void spend(int64_t steps = 1) {
    steps_to_check_ -= steps;
    if (steps_to_check_ < 0) check_time();
  }
  void allocate(int64_t bytes);

  double seconds_used() const;

 private:
  void check_time();

  double start_;
  double seconds_;
  int64_t bytes_left_;
  const std::atomic<bool>* stop_;
  int64_t steps_to_check_;
};

}  // namespace lockstep::grammar
