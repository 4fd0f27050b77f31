#pragma once

#include <vector>

#include "api/field.h"
#include "api/grammar/format.h"

namespace lockstep::grammar {

// One call of any of `functions`, or with `several` one or more, in the markup that `parser` reads.
// Each function has a name, and may have `parameters` and `strict`.
Format tool_calls(const std::vector<Field>& functions, ToolCallParser parser, bool several);

}  // namespace lockstep::grammar
