#pragma once

#include <vector>

#include "backend/backend.h"
#include "comm/transport.h"
#include "plan/step.h"
#include "program/program.h"

namespace lockstep {

// Walks a Program: compute goes to the backend, communication to the transport.
class Executor {
 public:
  // All four outlive it. `transport` is null on a lone rank.
  Executor(const Layout& layout, const Program& program, Backend& backend, Transport* transport);

  // Enqueues a step, from its graph if the shape names one. Backend::collect has its output.
  void launch(const StepShape& shape, const Batch& batch);
  // Records the graph of shape.graph_bucket, running the ops once beforehand so that nothing is
  // left to set itself up during capture. That counts as one step to collect.
  void capture(const StepShape& shape, const Batch& padding);

  // A Start, with its addresses and its sizes in a step of this shape.
  Collective collective(const op::Start& start, const StepShape& shape) const;

 private:
  void enqueue_ops(const StepShape& shape, const Extents& extents);

  const Layout& layout_;
  const Program& program_;
  Backend& backend_;
  Transport* transport_;
  std::vector<const Buffer*>
      row_source_;  // By op: the buffer with its rows; null if it always runs.
  std::vector<Transport::Ticket> tickets_;  // By the index of the Start.
};

}  // namespace lockstep
