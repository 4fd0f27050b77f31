#include "backend/cpu/thread_pool.h"

#include <system_error>

#include "base/error.h"
#include "base/units.h"

namespace lockstep::cpu {
namespace {

// Long enough to bridge the gaps within a step and between two. A wake-up costs more than its own
// time: the kernel may put the thread on its waker's core, and take 10 ms to move it away again.
constexpr Milliseconds kPollTime(2);

int32_t wait_for_change(const std::atomic<int32_t>& value, int32_t old) {
  const Clock::time_point until = Clock::now() + kPollTime;
  while (value == old && Clock::now() < until) std::this_thread::yield();
  value.wait(old);
  return value;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        while (wait_for_change(unclaimed_, 0) >= 0) take_tasks(thread);
      });
    }
  } catch (const std::system_error& error) {
    stop();
    fail(ErrorKind::kSystem, "cannot start {} threads ({}): use fewer", threads, error.what());
  }
}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::stop() {
  unclaimed_ = -1;
  unclaimed_.notify_all();
}

void ThreadPool::run(const Job& job) {
  if (job.count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < job.count; ++index) job.call(job.task, index, 0);
    return;
  }
  job_ = job;
  unfinished_ = static_cast<int32_t>(job.count);
  unclaimed_ = static_cast<int32_t>(job.count);
  unclaimed_.notify_all();
  take_tasks(0);
  for (int32_t left = unfinished_; left > 0;) left = wait_for_change(unfinished_, left);
}

void ThreadPool::take_tasks(int thread) {
  for (int32_t left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    job_.call(job_.task, job_.count - left, thread);
    if (--unfinished_ == 0) unfinished_.notify_all();
  }
}

}  // namespace lockstep::cpu
