#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace lockstep::grammar {

// Background threads get a tenth of a processor that a rank or the leader also wants.
enum class Priority : uint8_t { kNormal, kBackground };

void move_this_thread_to_background();  // For good.

// Threads that run tasks in the order of their arrival.
class WorkQueue {
 public:
  WorkQueue(int threads, Priority priority);
  ~WorkQueue() { stop(); }

  void post(std::function<void()> task);
  // Waits for the tasks that are running, and drops all others, later ones too.
  void stop();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool stopped_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep::grammar
