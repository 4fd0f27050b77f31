#include "plan/expert_placement.h"

#include <numeric>

#include "base/range.h"

namespace lockstep {

LayerPlacement default_placement(int32_t logical, int32_t physical, int32_t ranks) {
  LayerPlacement placement;
  for (int32_t rank = 0; rank < ranks; ++rank) {
    const int64_t first = split(logical, ranks, rank).begin;
    for (int64_t i = 0; i < split(physical, ranks, rank).size(); ++i) {
      placement.push_back(static_cast<int32_t>((first + i) % logical));
    }
  }
  return placement;
}

std::vector<int32_t> replica_table(std::span<const int32_t> placement, int32_t logical) {
  std::vector<int32_t> table(logical + 1);
  for (const int32_t expert : placement) ++table.at(expert + 1);
  std::partial_sum(table.begin(), table.end(), table.begin());
  std::vector<int32_t> next = table;
  table.resize(table.size() + placement.size());
  for (int32_t physical = 0; physical < std::ssize(placement); ++physical) {
    table[logical + 1 + next[placement[physical]]++] = physical;
  }
  return table;
}

}  // namespace lockstep
