#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "plan/engine.h"
#include "plan/layout.h"

namespace lockstep {

// One of the cells behind a router, as the router sees it.
struct RoutedCell {
  std::string url;
  std::string role;     // "worker", "prefill" or "decode".
  std::string state;    // The cell's own, or "unreachable" or "refused".
  std::string problem;  // Why it is one of those two.
  int64_t open_requests = 0;
  int64_t routed_requests = 0;
  int64_t moved_requests = 0;  // Those of them that had to be submitted again.
  CellStatus status;           // Empty while it is not linked.
};

// What the operator asks of a router's list of cells.
struct CellChange {
  std::string url;
  std::optional<CellRole> add_as;  // Without a role, the cell is drained and removed.
};

struct CellChangeOutcome {
  std::string url;      // As RoutedCell::url spells it.
  std::string refusal;  // Empty if the change has been made.
};

}  // namespace lockstep
