#pragma once

#include <string>

#include "text/reply_format.h"

// Templates that lockstep brings itself. The wording for DeepSeek is part of its prompt format.
namespace lockstep::chat {

// DeepSeek-V3.2 ships a Python encoder in place of a chat template.
std::string deepseek_v32_template();

// Renders `tools` as a section of the system prompt, for a chat template that leaves them out.
// The section asks for calls in the form that `parser` reads.
std::string tool_section_template(ToolCallParser parser);

// Renders `calls` as the text that follows a message's `content`, in the form that `parser` reads,
// for a chat template that leaves them out.
std::string tool_calls_template(ToolCallParser parser);

}  // namespace lockstep::chat
