#pragma once

#include <cstdint>
#include <vector>

#include "plan/layout.h"
#include "plan/step.h"
#include "program/program.h"

namespace lockstep {

Extents extents_of(const Layout& layout, RankId rank, const StepShape& shape);

// What a Start moves in one step on one rank, in elements.
struct Exchange {
  std::vector<int64_t> counts;  // For each member, as Collective::counts.
  int64_t in_offset = 0;        // Where in its buffer the data that this rank sends begins.
  int64_t out_offset = 0;
};

// Sizes come from the StepShape alone, so the members of a group cannot disagree about them.
Exchange exchange_of(const Layout& layout, const Program& program, const op::Start& start,
                     const StepShape& shape);

}  // namespace lockstep
