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

// Renders the `message` that holds tool calls or a result as plain text in Hermes's form, for a
// chat template that knows nothing of tools.
std::string hermes_message_template();

}  // namespace lockstep::chat
