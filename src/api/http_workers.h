#pragma once

// Boost 1.74 uses std::exchange without including its header.
#include <utility>

#include <sys/resource.h>
#include <unistd.h>

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <cstddef>

namespace lockstep {

// The threads that parse requests and write large replies. Work of each size has a pool of its own,
// so that it never queues behind work that is far larger.
class HttpWorkers {
 public:
  using Pool = boost::asio::thread_pool;

  // Null for work that is too small to be worth a worker.
  Pool* for_reply(size_t bytes) {
    if (bytes <= kInlineReplyBytes) return nullptr;
    return bytes <= kMediumReplyBytes ? &replies_ : &large_;
  }

  Pool& for_request(size_t body_bytes) {
    if (body_bytes <= kSmallBodyBytes) return small_;
    return body_bytes <= kMediumBodyBytes ? medium_ : large_;
  }

  Pool& for_slow_request() { return slow_; }  // See NeedsSlowWorker.

  template <class Work>
  void post(Pool& pool, Work work) {
    boost::asio::post(pool, [work = std::move(work), is_large = &pool == &large_]() mutable {
      // Ranks and the leader come first when there are too few cores for all.
      if (is_large) setpriority(PRIO_PROCESS, gettid(), kLargeWorkNiceness);
      work();
    });
  }

  void join() {
    for (Pool* pool : {&small_, &medium_, &large_, &slow_, &replies_}) pool->join();
  }

 private:
  static constexpr size_t kSmallBodyBytes = size_t{16} << 10;
  static constexpr size_t kMediumBodyBytes = size_t{1} << 20;
  static constexpr size_t kInlineReplyBytes = size_t{128} << 10;
  static constexpr size_t kMediumReplyBytes = size_t{8} << 20;
  static constexpr int kLargeWorkNiceness = 10;

  Pool small_{3};
  Pool medium_{3};
  Pool large_{2};  // Only workers hold parsed bodies, so this number bounds their memory.
  Pool slow_{3};
  Pool replies_{3};
};

}  // namespace lockstep
