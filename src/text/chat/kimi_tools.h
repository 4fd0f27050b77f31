#pragma once

#include <optional>
#include <string>

#include "base/json_fwd.h"

// What Kimi's prompts need beyond its chat template.
namespace lockstep::chat {

// Kimi-K2.5's template reads the tools from this variable, which its Python tokenizer sets.
inline constexpr const char* kTypeScriptToolsVariable = "tools_ts_str";

// At every depth. Kimi's tokenizers do this to the tools before the template sees them.
void sort_keys(Json& value);

// Declares the functions of sorted tools in TypeScript, as K2.5's tokenizer does. Nothing if a
// schema has no such form; the template then shows the tools as JSON.
std::optional<std::string> tools_as_typescript(const Json& tools);

// Kimi reads a call's function from its id, "functions.NAME:INDEX", where INDEX counts through the
// conversation. This gives that id to every call that lacks one, and to its result.
void give_kimi_call_ids(Json& messages);

}  // namespace lockstep::chat
