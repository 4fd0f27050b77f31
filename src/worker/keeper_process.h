#pragma once

namespace lockstep {

// The main function of `lockstep keeper`, which a supervisor starts for each of its ranks. A keeper
// owns the memory of that rank's weights, so that they outlast the rank's process. It never maps
// them and runs no kernel, so no fault of the rank can reach it. It ends with its supervisor.
int run_keeper_process();

}  // namespace lockstep
