#pragma once

#include <functional>
#include <vector>

#include "api/routed_cell.h"
#include "config/settings.h"
#include "router/address.h"

namespace lockstep {

// Sees the cells several times a second, until the router drains. What it throws ends the router.
using CellWatcher = std::function<void(const std::vector<RoutedCell>&, bool has_been_ready)>;

// Serves the API over `cells` until a signal. Call it before any thread has started.
void run_router(const Settings& settings, std::vector<router::CellAddress> cells,
                const CellWatcher& watch = {});

// `lockstep route`.
int route(const Settings& settings);

}  // namespace lockstep
