#pragma once

#include <span>
#include <vector>

#include "config/invocation.h"
#include "router/address.h"

namespace lockstep {

struct PlacedCell {
  Invocation invocation;        // As for a `lockstep serve` of its own.
  router::CellAddress address;  // Its port is 0 if it will take a free one.
  bool here = false;            // Whether this launcher runs a node of it.
};

struct Placement {
  std::vector<PlacedCell> cells;  // All of them, prefill cells first.
  bool has_router = true;         // If not, at most one cell is here.
};

// A fleet's cells before they are placed, which needs no machine. Throws an input error if the
// flags do not make a fleet.
std::vector<PlacedCell> list_cells(std::span<const Invocation> invocations);

// Deals GPUs and ports to a fleet's cells: all on this machine, or under srun by task, where the
// first of a cell's tasks on each node runs all its ranks there. Throws an input error if they
// do not fit.
Placement place_cells(std::span<const Invocation> invocations);

}  // namespace lockstep
