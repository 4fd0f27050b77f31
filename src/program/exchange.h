#pragma once

#include <cstdint>
#include <vector>

#include "plan/layout.h"
#include "plan/step.h"
#include "program/program.h"

namespace lockstep {

Extents extents_of(const Layout& layout, RankId rank, const StepShape& shape);

// The most rows of any step, however its tokens are routed to `top_k` experts each.
Extents largest_extents(const Layout& layout, int64_t top_k);

// What a Start moves in one step on one rank, in elements.
struct Exchange {
  std::vector<int64_t> counts;    // For each member, as Collective::counts.
  std::vector<int64_t> arrivals;  // As Collective::arrivals.
  int64_t in_offset = 0;          // Where in its buffer the data that this rank sends begins.
  int64_t out_offset = 0;
};

// What the last exchange of counts found: rows for, and rows from, each member of its group.
struct Traffic {
  std::vector<int32_t> sent;
  std::vector<int32_t> received;
};

// Sizes come from the StepShape, or from counts that both ends have seen, so the members of a group
// cannot disagree about them.
Exchange exchange_of(const Layout& layout, const Program& program, const op::Start& start,
                     const StepShape& shape, const Traffic& traffic = {});

}  // namespace lockstep
