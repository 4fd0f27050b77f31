#include "api/grammar/work_queue.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace lockstep::grammar {

// On Linux, niceness belongs to a thread.
void move_this_thread_to_background() {
  setpriority(PRIO_PROCESS, gettid(), std::min(getpriority(PRIO_PROCESS, gettid()) + 10, 19));
}

WorkQueue::WorkQueue(int threads, Priority priority) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this, priority] {
      if (priority == Priority::kBackground) move_this_thread_to_background();
      serve();
    });
  }
}

void WorkQueue::post(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (stopped_) return;
  tasks_.push_back(std::move(task));
  lock.unlock();
  changed_.notify_one();
}

void WorkQueue::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  tasks_.clear();
  lock.unlock();
  changed_.notify_all();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void WorkQueue::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopped_ || !tasks_.empty(); });
    if (stopped_) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace lockstep::grammar
