#pragma once

#include <optional>
#include <string>

#include "cluster/cell_shape.h"
#include "config/settings.h"
#include "control/rank_messages.h"

// What a cell's flags come to once it has lost nodes. `full` is their layout with all.
namespace lockstep {

// Why the cell never serves on with fewer nodes; empty if it does wherever the model fits.
std::string obstacle_to_shrinking(const Settings& settings, const Layout& full);

// The layout most like `full` for that many nodes, if any leaves room for a useful KV cache on
// devices like `device`, which is empty. It has no more lanes or stages, and no Programs yet.
std::optional<CellShape> resolve_smaller_shape(const Settings& settings, const Model& model,
                                               const Layout& full, int nodes,
                                               const DeviceReport& device);

}  // namespace lockstep
