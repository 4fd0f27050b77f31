#pragma once

#include <string>
#include <string_view>

#include "api/field.h"

// Reasoning as an opaque string that a client sends back with the next turn: a `signature` in the
// Messages API, and `encrypted_content` in the Responses API. It is encoded and not encrypted, so
// any cell or router can read it, and so can the client.
namespace lockstep {

std::string pack_reasoning(std::string_view text);

// Empty if the field is not given, or if another server wrote it. Throws if it is damaged.
std::string unpack_reasoning(const Field& packed);

}  // namespace lockstep
