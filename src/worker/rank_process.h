#pragma once

namespace lockstep {

// The main function of a rank's process, which a supervisor has started with kRankSocketFd and
// kRankProgressFd open. It returns the exit status once the supervisor hangs up.
int run_rank_process();

}  // namespace lockstep
