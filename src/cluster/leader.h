#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/progress_bar.h"
#include "base/stop_signal.h"
#include "base/waking_time.h"
#include "cluster/coordinator.h"
#include "cluster/incident_file.h"
#include "cluster/keepers.h"
#include "cluster/leader_watchdog.h"
#include "cluster/rendezvous.h"
#include "cluster/shape_finder.h"
#include "cluster/transfer/transfer_links.h"

namespace lockstep {

struct LeaderHooks {
  std::function<void(const Startup&)> on_ready;  // The first time only. May be empty.
  StepObserver steps;
  ShapeFinder::Resolve smaller_shape;  // Without it, the cell needs all its nodes.
};

// Node 0 of a cell: one loop, on the main thread, that connects the Coordinator to the clock, the
// sockets and the disk. It decides nothing itself.
class Leader : private Coordinator::Actions {
 public:
  // Verifies the Programs and takes the port for the other nodes, but starts nothing. Make it
  // before any thread: see StopSignal.
  Leader(CellSpec cell, Membership membership, CacheBudget budget, LeaderHooks hooks = {});

  Mailbox& mailbox() { return mailbox_; }
  const CellIdentity& identity() const { return membership_.identity; }
  const std::vector<Program>& programs() const { return programs_; }

  // Starts the cell and serves until a signal or Mailbox::request_stop. If the cell fails for good
  // it throws the verdict. Either way every request has ended by then, and every node been told.
  void run();

 private:
  void turn();
  void open_own_node(const std::string& address);
  void admit_nodes();
  void listen_to(int node);
  void wait_for_masks();
  void read_mailbox();
  void show_loading();
  void hang_if_asked();
  void sleep();

  void send(int node, const NodeCommand& command) override;
  void hang_up(int node) override { nodes_[node].reset(); }
  void deliver(RequestUpdate update) override;
  void say(log::Level level, const std::string& text) override;
  void publish(CellStatus status) override;
  void keep(IncidentRecord& record) override;
  void on_ready(const Startup& startup) override;
  ShapeSearch find_shape(int nodes, const DeviceReport& device) override {
    return shapes_.find(nodes, device);
  }

  StopSignal stop_signal_;
  CellSpec cell_;
  Membership membership_;
  LeaderHooks hooks_;
  Model model_;
  std::vector<Program> programs_;
  ShapeFinder shapes_;
  Mailbox mailbox_;
  Coordinator coordinator_;
  Rendezvous rendezvous_;
  std::unique_ptr<TransferLinks> transfers_;  // Null in a cell that works alone.
  IncidentFolder incidents_;
  Keepers keepers_;
  std::vector<std::unique_ptr<Node>> nodes_;  // Null while missing.
  std::unordered_map<RequestId, Engine::Sink> sinks_;
  std::optional<LeaderWatchdog> leader_watchdog_;
  std::optional<ProgressBar> loading_;
  std::vector<pollfd> interests_;
  Stopwatch stopwatch_;
  bool refused_ = false;  // A check or a conflict has stopped the cell before it began.
};

}  // namespace lockstep
