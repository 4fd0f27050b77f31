#pragma once

#include <span>

#include "config/invocation.h"

namespace lockstep {

// `lockstep bench --rehearse RANK`: runs that rank of each cell of a launch alone, reports its
// memory, its steps and its links, and projects the cell's throughput.
int rehearse(std::span<const Invocation> invocations);

}  // namespace lockstep
