#pragma once

#include <cstddef>
#include <string_view>

#include "base/json_fwd.h"
#include "text/json_budget.h"

// Checks the fields of a chat request, and puts them in the form that templates expect. Errors are
// input errors that name the field.
namespace lockstep::chat {

// Every message gets a string as its content, and loses its null members. A role outside
// OpenAI's is allowed only if `template_source` names it; failing that, "developer" is "system".
Json normalize_messages(const Json& messages, std::string_view template_source);

// Gives each tool call of messages[index] its arguments as an object, or else as a string of JSON.
void normalize_arguments(Json& messages, size_t index, bool as_objects, JsonBudget& budget);

// Null if there are none.
Json normalize_tools(const Json& tools);

// An object, with `thinking` and `enable_thinking` both set if either is.
Json normalize_template_kwargs(const Json& kwargs);

}  // namespace lockstep::chat
