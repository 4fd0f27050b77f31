#pragma once

#include <string>

#include "cluster/cache_budget.h"
#include "config/settings.h"
#include "model/model.h"
#include "plan/layout.h"

namespace lockstep {

inline constexpr int kMostLocalRanks = 256;

// What every dialect's flags come to. Each throws an input error, with the values and the remedy,
// if they are impossible.

// `node.count` and `node.rank`, in whichever way they were given.
NodeSettings resolve_node(const Settings& settings);
// How many cells SGLang's --dp-size asks for. The layout is that of each.
int resolve_replicas(const Settings& settings);
// `fallback` stands in where no --device is given.
Layout resolve_layout(const Settings& settings, const Model& whole, Device fallback);
CacheBudget resolve_budget(const Settings& settings);
int resolve_port(const Settings& settings);

// As in "16 cpu ranks on 2 nodes: 2 lanes of 8 ranks, experts in 16 sets".
std::string describe(const Layout& layout);

}  // namespace lockstep
