#pragma once

#include <span>

#include "config/invocation.h"

namespace lockstep {

// `lockstep plan`: says what the flags come to and whether it fits, without starting a rank.
int plan(std::span<const Invocation> invocations);

}  // namespace lockstep
