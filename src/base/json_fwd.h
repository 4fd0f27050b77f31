#pragma once

#include <nlohmann/json_fwd.hpp>

namespace lockstep {

// Objects keep their keys in order, as prompts rendered from them must.
using Json = nlohmann::ordered_json;

}  // namespace lockstep
