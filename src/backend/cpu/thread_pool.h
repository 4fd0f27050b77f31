#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace lockstep::cpu {

// Spreads tasks over the calling thread and `threads - 1` others, which sleep when idle. The caller
// waits only for tasks that were begun, never for a thread to wake. Running allocates nothing.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls `task(index, thread)` for each index below `count`, beginning them in ascending order,
  // and returns when all are done. A task must not throw.
  template <class Task>
  void run(int64_t count, const Task& task) {
    run({count, &task, [](const void* erased, int64_t index, int thread) {
           (*static_cast<const Task*>(erased))(index, thread);
         }});
  }

 private:
  struct Job {
    int64_t count = 0;
    const void* task = nullptr;
    void (*call)(const void* task, int64_t index, int thread) = nullptr;
  };

  void run(const Job& job);
  void take_tasks(int thread);
  void stop();

  Job job_;  // Read only by a thread that holds one of its tasks.
  alignas(64) std::atomic<int32_t> unclaimed_ = 0;  // Negative to stop the workers.
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  std::vector<std::jthread> workers_;
};

}  // namespace lockstep::cpu
