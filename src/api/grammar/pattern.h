#pragma once

#include <string>
#include <string_view>

namespace lockstep::grammar {

// Turns a regex over a string's characters into one over its spelling in JSON. xgrammar takes a
// schema's pattern for the latter, so that "." would let a bare quote or line feed through. What is
// not understood is copied, for xgrammar to refuse.
std::string pattern_in_json(std::string_view pattern);

}  // namespace lockstep::grammar
