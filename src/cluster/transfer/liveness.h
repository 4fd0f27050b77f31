#pragma once

#include <utility>

#include "base/error.h"
#include "base/waking_time.h"

namespace lockstep {

// Both ends of a connection between cells keep one.
class LinkHeartbeat {
 public:
  explicit LinkHeartbeat(double limit) : limit_(limit) {}

  void on_heard() { silent_ = 0; }
  // Throws a peer error once the other end has been silent for too long.
  void pass_time(double seconds) {
    since_ping_ += seconds;
    silent_ += waking(seconds);
    if (silent_ <= limit_) return;
    fail(ErrorKind::kPeer, "it has been silent for {:g} s (--transfer-timeout)", limit_);
  }
  // The other end may be less patient than this one, but waits at least a second.
  bool take_turn_to_ping() { return since_ping_ >= 0.25 && std::exchange(since_ping_, 0) > 0; }

 private:
  double limit_;
  double silent_ = 0;
  double since_ping_ = 0;
};

}  // namespace lockstep
