#pragma once

#include <optional>
#include <vector>

#include "backend/backend.h"
#include "comm/transport.h"
#include "control/rank_page.h"
#include "plan/step.h"
#include "program/exchange.h"
#include "program/program.h"
#include "worker/direct_exchange.h"
#include "worker/fault_injector.h"

namespace lockstep {

// Walks a Program: compute goes to the backend, communication to the transport, or to
// peer memory where that can take it.
class Executor {
 public:
  // All outlive it. `transport` is null on a lone rank.
  Executor(const Layout& layout, const Program& program, Backend& backend, Transport* transport,
           RankPage& page, FaultInjector& injector);

  // Before any step. `peers` is connected, and outlives the executor.
  void use_peer_memory(PeerLinks& peers, const PeerPaths& paths);
  // Whether graphs can hold the steps of their buckets, which they cannot if the host must count.
  bool can_capture() const { return layout_.exchange == ExpertExchange::kGather || direct_; }
  const DirectExchange* direct_exchange() const { return direct_ ? &*direct_ : nullptr; }

  // Enqueues a step, from its graph if the shape names one. Backend::collect has its output.
  // A counted exchange makes it wait for the device, and fills in the batch's extents.
  void launch(const StepShape& shape, Batch& batch);
  // Records the graph of shape.graph_bucket, running the ops once beforehand so that nothing is
  // left to set itself up during capture. That counts as one step to collect.
  void capture(const StepShape& shape, Batch& padding);

  // A Start, with its addresses and its sizes in a step of this shape.
  Collective collective(const op::Start& start, const StepShape& shape,
                        const Traffic& traffic) const;
  // For the transport to finish. `index` is that of the Start.
  Transport::Ticket start(int32_t index, const Collective& collective) const;

 private:
  void enqueue_ops(const StepShape& shape, Extents& extents);
  void enqueue_op(int32_t index, const StepShape& shape, Extents& extents);
  void exchange_directly(int32_t index, const StepShape& shape);
  void show_activity(int64_t step, int32_t op);
  void read_counts(const op::Start& start, Extents& extents);

  const Layout& layout_;
  const Program& program_;
  Backend& backend_;
  Transport* transport_;
  PeerLinks* peers_ = nullptr;
  std::optional<DirectExchange> direct_;
  RankPage& page_;
  FaultInjector& injector_;
  // By op: the buffer with its rows; null if it always runs.
  std::vector<const Buffer*> row_source_;
  Traffic traffic_;
  std::vector<Transport::Ticket> tickets_;  // By the index of the Start.
};

}  // namespace lockstep
