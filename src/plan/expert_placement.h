#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/wire.h"

// Which of the model's experts each rank holds. Rank r of a stage has the physical experts
// split(physical experts, stage width, r).
namespace lockstep {

// For each physical expert of a layer, the logical one that it is a copy of. Every logical expert
// has at least one.
using LayerPlacement = std::vector<int32_t>;
// By layer, the dense ones included.
using ExpertPlacement = std::vector<LayerPlacement>;

// Each rank holds what it would without a table, and then copies of the experts that follow those.
LayerPlacement default_placement(int32_t logical, int32_t physical, int32_t ranks);

// The inverse of a placement, as op::MapExperts reads it: `logical` + 1 offsets, and after them all
// physical experts. Those of logical expert e lie between offsets e and e + 1.
std::vector<int32_t> replica_table(std::span<const int32_t> placement, int32_t logical);

// The physical expert that a token takes if it is the `turn`th to be routed.
constexpr int32_t replica_of(const int32_t* table, int32_t logical, int32_t expert, int64_t turn) {
  return table[logical + 1 + table[expert] + turn % (table[expert + 1] - table[expert])];
}

// One physical expert's weights replace those of another, on another rank.
struct ExpertCopy {
  int32_t from = 0;
  int32_t to = 0;

  LOCKSTEP_WIRE_FIELDS(from, to)
};

// What a step changes in one layer. The copies happen at once, so two of them can be a swap. No
// rank sends more than one, and none receives more than one.
struct ExpertMove {
  int32_t layer = 0;
  std::vector<ExpertCopy> copies;
  LayerPlacement placement;  // Afterwards.

  LOCKSTEP_WIRE_FIELDS(layer, copies, placement)
};

// A rank's op::MapExperts::loads, or nothing if another rank counts its tokens.
struct ExpertLoads {
  std::vector<uint32_t> counts;

  LOCKSTEP_WIRE_FIELDS(counts)
};

}  // namespace lockstep
