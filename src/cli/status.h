#pragma once

#include "config/settings.h"

namespace lockstep {

// `lockstep status`: prints the state of a running cell or router.
int status(const Settings& settings);

}  // namespace lockstep
