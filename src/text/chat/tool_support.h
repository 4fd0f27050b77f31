#pragma once

#include <functional>
#include <string>

#include "base/json_fwd.h"

namespace lockstep::chat {

// What a chat template does with tools, calls and results. What it leaves out, lockstep writes into
// the text of the messages.
struct ToolSupport {
  bool shows_tools = false;
  bool shows_tools_of_messages = false;  // DeepSeek-V3.2 also takes tools on a message.
  bool shows_calls = false;              // In a message that has no text.
  bool shows_calls_beside_text = false;
  bool shows_several_calls = false;
  bool shows_results = false;
  bool calls_need_null_content = false;  // As in the first templates of DeepSeek-V3 and R1.
  bool takes_object_arguments = false;   // Otherwise it wants them as a string of JSON.
};

// Finds out by rendering sample conversations. `render` may throw an Error to reject one.
ToolSupport probe_tool_support(
    const std::function<std::string(const Json& messages, const Json& tools)>& render);

}  // namespace lockstep::chat
