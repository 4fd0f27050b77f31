#pragma once

#include <string>

#include "base/json_fwd.h"
#include "text/reply_format.h"

namespace lockstep {

// The fields of an OpenAI chat request that shape its prompt, as the client sent them. They are
// checked when the prompt is rendered. An absent field is a null pointer or JSON null.
struct ChatRequest {
  const Json* messages = nullptr;
  const Json* tools = nullptr;            // Leave out for `tool_choice: "none"`.
  const Json* template_kwargs = nullptr;  // `thinking` and `enable_thinking` stand for each other.
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // Overrides add_generation_prompt.
};

struct ChatPrompt {
  std::string text;  // Holds its own BOS: encode it without adding special tokens.
  ReplyFormat reply_format;
};

}  // namespace lockstep
