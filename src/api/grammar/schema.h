#pragma once

#include <string>

#include "api/field.h"

namespace lockstep::grammar {

// A JSON schema, rewritten so that xgrammar reads it as the standard does. A keyword that cannot be
// enforced is an input error if `strict`, and is otherwise passed over.
std::string prepare_schema(const Field& schema, bool strict);

}  // namespace lockstep::grammar
