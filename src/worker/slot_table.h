#pragma once

#include <cstdint>

#include "backend/batch.h"
#include "plan/layout.h"
#include "plan/step.h"

namespace lockstep {

// A rank's copy of its lane's running requests, kept current by the scheduler's deltas.
class SlotTable {
 public:
  // `pages` is the size of the lane's pool.
  SlotTable(const Layout& layout, RankId rank, int32_t pages);

  // Applies the lane's delta and returns the step's batch, which is valid until the next call.
  // Aborts on a delta that no scheduler should send, such as one that uses a stale page.
  const Batch& begin_step(const StepShape& shape, const LaneDelta& delta);
  // Every rank calls this with the output of each step, in order. Only the result of a rank that
  // samples has samples, and only that one goes to the scheduler.
  StepResult end_step(StepOutput output);
};

// A batch of this shape that is all padding and touches no page, to capture or warm up with.
Batch padding_batch(const StepShape& shape, int lane);

}  // namespace lockstep
