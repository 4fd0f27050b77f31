#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/syntax.h"

namespace lockstep::jinja {

// Throws an input error for bad syntax and for any construct that we lack, and leaves `line` there.
std::vector<Statement> parse_template(std::string_view source, int& line);

}  // namespace lockstep::jinja
