#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/layout.h"
#include "program/position.h"
#include "program/program.h"

namespace lockstep {

// The ranks at the root of a stall, found by following waits: those that are suspended, or else
// those that have work and wait for nobody. If every such rank is inside communication that all of
// its group has entered, the link is at fault and the whole group is named.
// `programs` and `positions` are indexed by rank; `last_step` is the last that was sent out.
std::vector<RankId> find_culprits(const Layout& layout, std::span<const Program> programs,
                                  std::span<const Position> positions, int64_t last_step);

}  // namespace lockstep
