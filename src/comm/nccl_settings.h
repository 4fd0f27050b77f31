#pragma once

#include <string>

#include "comm/transport.h"

namespace lockstep::comm {

// Gives NCCL lockstep's defaults for what neither the environment nor nccl.conf sets. Throws an
// input error for a setting that lockstep cannot run under. Call it before any NCCL function.
void prepare_nccl_environment(const TransportOptions& options);

// The setting that keeps NCCL's GPUs out of each other's memory, as in "NCCL_P2P_DISABLE=1". Empty
// if there is none.
std::string setting_against_peer_access();

// Whether the site has ruled out GPU-initiated networking.
bool gin_is_turned_off();

}  // namespace lockstep::comm
