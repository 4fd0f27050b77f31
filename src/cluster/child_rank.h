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
  // Runs this same program as `lockstep rank`, in a cell of `world_size` ranks.
  explicit ChildRank(int world_size);
  ~ChildRank() { kill(); }

  Channel& channel() { return *channel_; }
  // Call it once for each heartbeat: it compares with its last answer.
  Position position();
  // Copies what the rank has printed to standard error, and returns the end of it.
  std::string pass_on_output();
  // How the process has ended, if it has or is about to.
  std::optional<std::string> ending();
  // Whether it has given back all that it held.
  bool gone();

  // Asks the process to end, by hanging up.
  void dismiss();
  void kill();

 private:
  void update_state();
  bool is_running(int64_t cpu_nanoseconds);

  int world_size_;
  SharedMemory page_;
  std::optional<Channel> channel_;
  UniqueFd output_;
  pid_t pid_ = 0;
  bool suspended_ = false;
  bool reaped_ = false;
  std::optional<int> wait_status_;

  Position last_;
  int64_t last_cpu_nanoseconds_ = 0;
  bool tallied_ = false;  // Since it last moved.
};

}  // namespace lockstep
