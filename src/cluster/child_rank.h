#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "base/channel.h"
#include "base/shared_memory.h"
#include "program/position.h"

namespace lockstep {

// A rank's process, as its supervisor holds it. The process cannot outlive this object, or the
// thread that made it, which must therefore be the main thread.
class ChildRank {
 public:
  // Runs this same program as `lockstep rank`.
  ChildRank();
  ~ChildRank();

  Channel& channel() { return *channel_; }
  Position position();
  // How the process ended, if it has.
  std::optional<std::string> ending();

  // Asks the process to end, by hanging up.
  void dismiss();
  void kill();

 private:
  void update_state();

  SharedMemory progress_;
  std::optional<Channel> channel_;
  pid_t pid_ = 0;
  bool suspended_ = false;
  std::optional<int> wait_status_;
};

}  // namespace lockstep
