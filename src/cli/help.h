#pragma once

#include <string>

#include "config/settings.h"

namespace lockstep {

std::string overview();
std::string help_for(Command command, Dialect dialect);
// docs/flags.md.
std::string flag_reference();

}  // namespace lockstep
