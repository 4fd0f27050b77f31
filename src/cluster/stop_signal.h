#pragma once

#include <poll.h>

#include "base/file.h"

namespace lockstep {

// Turns SIGINT and SIGTERM into something to poll. Make it before starting any thread, so that
// all threads leave those signals to it.
class StopSignal {
 public:
  StopSignal();

  bool raised();
  pollfd interest() const { return {.fd = fd_.get(), .events = POLLIN}; }

 private:
  UniqueFd fd_;
  bool raised_ = false;
};

}  // namespace lockstep
