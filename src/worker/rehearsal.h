#pragma once

#include <functional>

#include "worker/executor.h"

namespace lockstep {

// Runs each distinct communication op of the Program on its real buffers, in three rounds with
// empty, skewed and full batches, and checks every value that arrives. A link that connects but
// does not deliver is so found before any weight is read. Every rank runs it at the same time.
struct Rehearsal {
  const Layout& layout;
  const Program& program;
  const Executor& executor;
  Backend& backend;
  Transport& transport;
  RankPage& page;
  Saboteur& saboteur;
  std::function<void(Call)> announce;  // Tells the leader of a call, before it is made.

  void run() const;

 private:
  void run(int32_t round, int32_t index) const;
};

}  // namespace lockstep
