#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/layout.h"
#include "program/program.h"

namespace lockstep {

// Why a set of Programs must not run.
struct Violation {
  std::vector<RankId> ranks;  // The one at fault, or two that disagree.
  std::string message;        // Names those ranks and their ops.
};

// Checks each pass of one rank alone: every buffer and every exchange holds the pass's largest
// step, no activation is read before it is written, none is touched while it is being communicated,
// and graphs and peer memory are asked only for what they can do.
std::optional<Violation> verify_rank(const Layout& layout, const Program& program);

// Checks each pass across the ranks: the members of a group start the same ops in the same
// order, with the same types and sizes, and cannot deadlock over stages + 2 steps even if every
// send blocks. A stage's ranks also agree on the order across groups, and take their input first.
// Sizes are compared as formulas, so the result holds for every StepShape.
// `programs` is indexed by rank.
std::optional<Violation> verify_communication(const Layout& layout,
                                              std::span<const Program> programs);

// Both of the above. It needs no hardware, at any world size.
std::optional<Violation> verify(const Layout& layout, std::span<const Program> programs);

}  // namespace lockstep
