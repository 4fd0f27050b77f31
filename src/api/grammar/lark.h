#pragma once

#include <string>
#include <string_view>

namespace lockstep::grammar {

// A regular expression for the strings of a Lark grammar's rule `start`. Throws an input error if
// the grammar is malformed, recursive or too large, or has %ignore, flags or templates.
std::string pattern_of_lark(std::string_view grammar);

// The same for a regular expression whose dot is Lark's, and so takes all but a line feed. Throws
// an input error unless it could stand in a group; the rest of its syntax is not checked.
std::string pattern_of_lark_regex(std::string_view regex);

}  // namespace lockstep::grammar
