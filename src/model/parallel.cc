#include "model/parallel.h"

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace lockstep {

void run_in_parallel(size_t count, int threads, const std::function<void(size_t, int)>& job) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&](int thread) {
    try {
      for (size_t item = next++; item < count && !failed; item = next++) job(item, thread);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> others;
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
    work(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lockstep
