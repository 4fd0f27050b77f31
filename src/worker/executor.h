#pragma once

#include <map>
#include <vector>

#include "backend/backend.h"
#include "comm/peer/peer_links.h"
#include "comm/transport.h"
#include "control/rank_page.h"
#include "plan/step.h"
#include "program/exchange.h"
#include "program/program.h"
#include "worker/fault_injector.h"

namespace lockstep {

// Walks the pass that a step names, and decides nothing: compute goes to the backend, and
// communication to the transport or to peer memory, as each op says.
class Executor {
 public:
  // All outlive it. `transport` is null on a lone rank, and `peers` if no pass will need it.
  Executor(const Layout& layout, const Program& program, Backend& backend, Transport* transport,
           PeerLinks* peers, RankPage& page, FaultInjector& injector);

  // Enqueues a step, from its graph if the shape names one. Backend::collect has its output.
  // It fills in what the batch takes from the shape. A counted exchange makes it wait for the
  // device.
  void launch(const StepShape& shape, Batch& batch);
  // Records the graph of the shape, running the ops once beforehand so that nothing is
  // left to set itself up during capture. That counts as one step to collect.
  void capture(const StepShape& shape, Batch& padding);

  // A collective of the op at `index`, with its addresses and its sizes in a step of this shape.
  Collective resolve(int32_t index, const op::Start& start, const StepShape& shape,
                     const RowCounts& counted) const;
  // The same for the Dispatch or Combine through peer memory at `index`.
  ExchangeBuffers resolve(int32_t index, const StepShape& shape) const;

 private:
  void complete(Batch& batch, const StepShape& shape);
  std::byte* address(BufferId buffer, int32_t op) const;  // As that op sees it.
  void enqueue_pass(const StepShape& whole, Batch& batch);
  void begin_communication(int32_t index, const StepShape& shape, Extents& extents);
  void finish_communication(int32_t start, const StepShape& shape);
  void read_counts(const op::Start& start, Extents& extents);
  void show_activity(int64_t step, int32_t op, int32_t first_op);

  const Layout& layout_;
  const Program& program_;
  Backend& backend_;
  Transport* transport_;
  PeerLinks* peers_;
  RankPage& page_;
  FaultInjector& injector_;
  // By op: the buffer with its rows; null if it always runs.
  std::vector<const Buffer*> row_source_;
  std::map<GroupId, RowCounts> counted_;
  Extents first_half_;                                   // Of the last step with micro-batches.
  std::vector<std::vector<Transport::Ticket>> tickets_;  // By the op that began them.
};

}  // namespace lockstep
