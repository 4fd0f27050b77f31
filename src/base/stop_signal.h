#pragma once

#include <poll.h>
#include <sys/types.h>

#include <cstdint>

#include "base/file.h"

namespace lockstep {

// Turns SIGINT and SIGTERM into something to poll. Make it before starting any thread, so that
// all threads leave those signals to it.
class StopSignal {
 public:
  StopSignal();

  // SIGTERM asks to finish the work at hand; SIGINT, or any second signal, to stop at once.
  // A SIGTERM from relay() is never a second signal, nor does it make another one so.
  enum class Wish : uint8_t { kNone, kFinish, kStop };

  Wish wish();
  bool raised() { return wish() != Wish::kNone; }
  pollfd interest() const { return {.fd = fd_.get(), .events = POLLIN}; }

  // Passes a wish on to a child. That may have had the same signal already, since srun and systemd
  // signal every process.
  static void relay(Wish wish, pid_t child);
  // For a forked child, which has inherited the blocking of both signals.
  static void unblock();

 private:
  UniqueFd fd_;
  Wish wish_ = Wish::kNone;
  int terminations_ = 0;
};

}  // namespace lockstep
