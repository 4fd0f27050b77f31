#pragma once

#include <poll.h>

#include <future>
#include <string>

#include "base/file.h"
#include "base/units.h"

namespace lockstep {

// A connection that is being made on another thread, since resolving a name can block for long.
// It may be destroyed at any time.
class Dial {
 public:
  // `address` is HOST:PORT.
  Dial(std::string address, Milliseconds limit);

  // Invalid until it is made, after which this object is spent. Throws a peer error if it cannot
  // be.
  UniqueFd take();
  pollfd interest() const { return {.fd = ended_.get(), .events = POLLIN}; }

 private:
  std::future<UniqueFd> socket_;
  UniqueFd ended_;  // A pipe, whose other end the thread closes.
};

}  // namespace lockstep
