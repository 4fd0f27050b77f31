#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/child_process.h"
#include "base/error.h"
#include "launch/serve.h"
#include "plan/layout.h"

namespace lockstep {

// A node of a cell, in a copy of this process. It cannot outlive this object or the main thread,
// which must be the only thread when it is made.
class ChildCell {
 public:
  using Body = std::function<int(const ServeHooks&)>;  // Returns an exit status.

  ChildCell(std::string name, CellRole role, const Body& body);
  ~ChildCell();  // Gives it some seconds to stop, and then kills it.

  CellRole role() const { return role_; }
  pid_t pid() const { return process_.pid(); }
  uint16_t wait_for_port();  // Throws its failure if it ends first.
  std::optional<Error> ending();
  void ask_to_stop();

  // These three are as of the last call of ending().
  std::optional<uint16_t> port() const { return port_; }
  bool has_been_ready() const { return has_been_ready_; }
  bool ended_cleanly() const { return ended_cleanly_; }

 private:
  void listen();

  std::string name_;
  CellRole role_;
  ChildProcess process_;
  std::optional<Clock::time_point> deadline_;  // Set once it has been asked to stop.
  std::optional<uint16_t> port_;
  std::optional<Error> failure_;
  bool has_been_ready_ = false;
  bool ended_cleanly_ = false;
};

}  // namespace lockstep
