#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/expert_placement.h"

namespace lockstep {

// The ranks of a stage, as far as the search needs to know them.
struct StageRanks {
  int32_t count = 0;
  int32_t on_a_node = 0;
};

// The search does not promise to end, so callers stop after so many steps on the same counts.
inline constexpr int kMostImprovements = 128;

// Evens out one layer's load by as much as one step can, and returns the copies that did it: swaps
// of two experts, and further replicas of busy ones in the place of spare replicas of others. There
// are none once the layer is even enough, or no move gains more than the counts' noise. `tokens`
// are the choices of each logical expert, which its replicas are taken to share equally.
std::vector<ExpertCopy> improve_placement(LayerPlacement& placement,
                                          std::span<const int64_t> tokens, StageRanks ranks);

}  // namespace lockstep
