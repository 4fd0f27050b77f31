#pragma once

#include <string>
#include <vector>

#include "text/jinja/heap.h"
#include "text/jinja/syntax.h"

namespace lockstep::jinja {

// Runs a template. `line` follows it, so that the caller can say where an error arose.
std::string evaluate_template(Heap& heap, const std::vector<Statement>& body, const Dict& variables,
                              int& line);

}  // namespace lockstep::jinja
