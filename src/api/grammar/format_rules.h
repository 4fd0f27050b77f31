#pragma once

#include <bitset>

#include "api/grammar/format.h"
#include "api/grammar/network.h"

namespace lockstep::grammar {

// Throws an input error if the format, or a schema, pattern or grammar in it, is malformed or
// cannot be enforced, or if nothing matches it.
Network network_of(const Format& format, const std::bitset<256>& writable, Budget& budget);

}  // namespace lockstep::grammar
