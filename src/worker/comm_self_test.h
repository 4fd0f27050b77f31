#pragma once

#include <functional>

#include "worker/executor.h"

namespace lockstep {

// Runs each distinct communication op of the Program on its real buffers, in three rounds with
// empty, skewed and full batches, and checks every value that arrives. A link that connects but
// does not deliver is so found before any weight is read. Every rank runs it at the same time.
struct CommSelfTest {
  const Layout& layout;
  const Program& program;
  const Executor& executor;
  Backend& backend;
  Transport& transport;
  PeerLinks* peers;  // Null if the executor uses none.
  RankPage& page;
  FaultInjector& injector;
  std::function<void(Call)> announce;  // Tells the leader of a call, before it is made.

  void run() const;

 private:
  void run(int32_t round, int32_t index) const;
  void run(int32_t round, const DirectExchange& exchange) const;
  // Waits for the device, so that the rank is inside the last call that it announced.
  void wait_inside(BufferId any, const std::function<void()>& call) const;
};

}  // namespace lockstep
