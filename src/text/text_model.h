#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/ids.h"
#include "text/chat.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace lockstep {

// An empty string takes what the checkpoint has, or suggests.
struct TextOptions {
  std::string chat_template_file;
  std::string reasoning_parser;
  std::string tool_call_parser;
};

// What was found in the checkpoint. A string is empty where it has none.
struct TextInfo {
  std::string bos_token;
  std::string eos_token;
  std::string pad_token;
  std::string chat_template;
  // The tokenizer's EOS and every eos_token_id of config.json and generation_config.json.
  std::vector<Token> stop_tokens;
  ReasoningParser reasoning_parser = ReasoningParser::kNone;
  ToolCallParser tool_call_parser = ToolCallParser::kNone;
};

// Everything textual about a checkpoint. Immutable, so threads may share one.
class TextModel {
 public:
  // Throws an input error that names the file, and any component or construct that we lack.
  explicit TextModel(const std::string& folder, const TextOptions& options = {});
  ~TextModel();

  const Tokenizer& tokenizer() const;
  const TextInfo& info() const;

  // Throws an input error if the request is malformed, the template rejects it or passes its
  // limits, or the checkpoint has no chat template.
  ChatPrompt render_chat(const ChatRequest& request) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace lockstep
