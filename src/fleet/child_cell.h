#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/child_process.h"
#include "base/error.h"
#include "plan/layout.h"

namespace lockstep {

// Node 0 of a cell, in a copy of this process. It cannot outlive this object or the main thread,
// which must be the only thread when it is made.
class ChildCell {
 public:
  // Tells its argument the cell's HTTP port, and returns an exit status.
  using Body = std::function<int(const std::function<void(int)>& on_port)>;

  ChildCell(std::string name, CellRole role, const Body& body);
  ~ChildCell();  // Gives it some seconds to stop, and then kills it.

  CellRole role() const { return role_; }
  uint16_t wait_for_port();  // Throws its failure if it ends first.
  std::optional<Error> ending();
  void ask_to_stop();

 private:
  void listen();

  std::string name_;
  CellRole role_;
  ChildProcess process_;
  std::optional<Clock::time_point> deadline_;  // Set once it has been asked to stop.
  std::optional<uint16_t> port_;
  std::optional<Error> failure_;
};

}  // namespace lockstep
