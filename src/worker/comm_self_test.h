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
  PeerLinks* peers;  // If null, the ops that need it are left out.
  RankPage& page;
  FaultInjector& injector;
  std::function<void(SelfTestCall)> announce;  // Tells the leader of a call, before it is made.

  void run() const;

 private:
  void run_collective(int32_t round, int32_t index, const op::Start& start) const;
  void run_peer_exchange(int32_t round, int32_t index) const;
  int32_t most_tokens(int32_t index) const;  // Of a lane, in the op's pass.
  // Waits for the device, so that the rank is inside the last call that it announced.
  void wait_inside(BufferId any, const std::function<void()>& call) const;
};

}  // namespace lockstep
