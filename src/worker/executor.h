#pragma once

#include <vector>

#include "backend/backend.h"
#include "comm/transport.h"
#include "plan/step.h"
#include "program/exchange.h"
#include "program/program.h"

namespace lockstep {

// Walks a Program: compute goes to the backend, communication to the transport.
class Executor {
 public:
  // All four outlive it. `transport` is null on a lone rank.
  Executor(const Layout& layout, const Program& program, Backend& backend, Transport* transport);

  // Enqueues a step, from its graph if the shape names one. Backend::collect has its output.
  // A counted exchange makes it wait for the device, and fills in the batch's extents.
  void launch(const StepShape& shape, Batch& batch);
  // Records the graph of shape.graph_bucket, running the ops once beforehand so that nothing is
  // left to set itself up during capture. That counts as one step to collect.
  void capture(const StepShape& shape, Batch& padding);

  // A Start, with its addresses and its sizes in a step of this shape.
  Collective collective(const op::Start& start, const StepShape& shape,
                        const Traffic& traffic) const;

 private:
  void enqueue_ops(const StepShape& shape, Extents& extents);
  void read_counts(const op::Start& start, Extents& extents);

  const Layout& layout_;
  const Program& program_;
  Backend& backend_;
  Transport* transport_;
  std::vector<const Buffer*>
      row_source_;  // By op: the buffer with its rows; null if it always runs.
  Traffic traffic_;
  std::vector<Transport::Ticket> tickets_;  // By the index of the Start.
};

}  // namespace lockstep
