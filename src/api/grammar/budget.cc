#include "api/grammar/budget.h"

#include <ctime>

namespace lockstep::grammar {
namespace {

constexpr int64_t kStepsBetweenChecks = 4096;
constexpr int64_t kBytesPerStep = 64;

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

}  // namespace

Budget::Budget(double seconds, int64_t bytes, const std::atomic<bool>* stop)
    : start_(thread_seconds()),
      seconds_(seconds),
      bytes_left_(bytes),
      stop_(stop),
      steps_to_check_(kStepsBetweenChecks) {}

void Budget::allocate(int64_t bytes) {
  bytes_left_ -= bytes;
  if (bytes_left_ < 0) throw OverBudget();
  spend(1 + bytes / kBytesPerStep);
}

double Budget::seconds_used() const {
  return thread_seconds() - start_;
}

void Budget::check_time() {
  if (seconds_used() > seconds_ || (stop_ != nullptr && *stop_)) throw OverBudget();
  steps_to_check_ = kStepsBetweenChecks;
}

}  // namespace lockstep::grammar
