#pragma once

#include <string_view>

#include "base/json_fwd.h"
#include "text/jinja/heap.h"
#include "text/jinja/value.h"

namespace lockstep::jinja {

Value from_json(Heap& heap, const Json& json);
Value from_json_text(Heap& heap, std::string_view text);

}  // namespace lockstep::jinja
