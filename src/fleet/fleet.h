#pragma once

#include <span>

#include "config/invocation.h"

// A fleet is several cells and their router, started by one `lockstep serve`.
namespace lockstep {

// Whether the flags ask for replicas, or for prefill and decode cells.
bool is_fleet(std::span<const Invocation> invocations);

// Runs the fleet, or under Slurm this task's part of it. Call it before any thread has started.
int serve_fleet(std::span<const Invocation> invocations);

}  // namespace lockstep
