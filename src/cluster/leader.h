#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/progress_bar.h"
#include "cluster/dispatcher.h"
#include "cluster/rendezvous.h"
#include "cluster/startup.h"
#include "cluster/stop_signal.h"
#include "cluster/watchdog.h"

namespace lockstep {

// Builds every rank's Program. Throws if the verifier rejects them.
std::vector<Program> build_verified_programs(const Model& model, const Layout& layout);

struct LeaderHooks {
  std::function<void(const Startup&)> on_ready;  // May be empty.
  StepObserver steps;
};

// Node 0 of a cell: one loop, on the main thread, that connects the state machines to the sockets.
class Leader {
 public:
  // Verifies the Programs and takes the port for the other nodes, but starts nothing. Make it
  // before any thread: see StopSignal.
  Leader(CellSpec cell, Membership membership, CacheBudget budget, LeaderHooks hooks = {});

  Mailbox& mailbox() { return mailbox_; }
  const std::vector<Program>& programs() const { return programs_; }

  // Starts the cell and serves until a signal or Mailbox::request_stop. If the cell fails it throws
  // the verdict. Either way every request has ended by then, and every node has been told.
  void run();

 private:
  void turn();
  void gather_nodes();
  void handle(int node, NodeReport report);
  void on_phase_done(RankId rank, PhaseDone done);
  void become_ready();
  void send_plans();
  void send_to_all(const NodeCommand& command);
  void tick();
  void publish(CellState state, std::vector<Incident> incidents = {});
  std::vector<RankId> culprits() const;
  void shut_down(const std::optional<Fault>& fault);

  StopSignal stop_signal_;
  CellSpec cell_;
  Membership membership_;
  LeaderHooks hooks_;
  Model model_;
  std::vector<Program> programs_;
  Mailbox mailbox_;
  Dispatcher dispatcher_;
  Startup startup_;
  Roster roster_;
  Watchdog watchdog_;
  std::optional<Rendezvous> rendezvous_;      // Until all nodes have joined.
  std::vector<std::unique_ptr<Node>> nodes_;  // Null until joined.
  std::optional<ProgressBar> loading_;
  std::vector<pollfd> interests_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_tick_;
};

}  // namespace lockstep
