#pragma once

#include <span>
#include <string>
#include <vector>

#include "config/invocation.h"

namespace lockstep {

// The --dialect among `words`.
Dialect dialect_of(std::span<const std::string> words);

// Reads the environment ("NAME=value" each), then any config file, then the command line. The
// result has one entry, unless the config file describes separate prefill and decode cells. A
// flag that cannot be read does not throw: it is among each entry's errors.
std::vector<Invocation> parse_invocations(Command command, std::span<const std::string> words,
                                          std::span<const std::string> environment);

}  // namespace lockstep
