#pragma once

#include <poll.h>

#include <cstdint>

#include "base/file.h"

namespace lockstep {

// Turns SIGINT and SIGTERM into something to poll. Make it before starting any thread, so that
// all threads leave those signals to it.
class StopSignal {
 public:
  StopSignal();

  // SIGTERM asks to finish the work at hand; SIGINT, or any second signal, to stop at once.
  enum class Wish : uint8_t { kNone, kFinish, kStop };

  Wish wish();
  bool raised() { return wish() != Wish::kNone; }
  pollfd interest() const { return {.fd = fd_.get(), .events = POLLIN}; }

 private:
  UniqueFd fd_;
  Wish wish_ = Wish::kNone;
};

}  // namespace lockstep
