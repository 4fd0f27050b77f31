#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::grammar {

// The pattern for a whole string of a schema's `format`, if it is one that we know.
std::optional<std::string> pattern_of_format(std::string_view format);

}  // namespace lockstep::grammar
