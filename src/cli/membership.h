#pragma once

#include "cli/invocation.h"
#include "cluster/membership.h"

namespace lockstep {

// How this node takes part in its cell, as far as the flags and the environment say.
Membership membership_of(const Invocation& invocation);

}  // namespace lockstep
