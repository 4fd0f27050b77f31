#pragma once

#include "cluster/membership.h"
#include "config/invocation.h"

namespace lockstep {

Credentials credentials_of(const Settings& settings);

// How this node takes part in its cell, as far as the flags and the environment say.
Membership membership_of(const Invocation& invocation);

}  // namespace lockstep
