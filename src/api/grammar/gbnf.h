#pragma once

#include <string_view>

#include "api/grammar/network.h"

namespace lockstep::grammar {

// Adds the rules of a grammar in GBNF, the notation of llama.cpp and xgrammar, and returns the one
// named root. Throws an input error that names the position of a mistake.
RuleId add_gbnf(NetworkBuilder& network, std::string_view text);

}  // namespace lockstep::grammar
