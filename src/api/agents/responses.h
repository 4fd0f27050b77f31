#pragma once

#include <map>
#include <memory>
#include <string>

#include "api/completion_request.h"

// OpenAI's Responses API: /v1/responses and its input_tokens. No response is stored.
namespace lockstep {

CompletionRequest read_responses_request(const Field& body, Front& front);
std::string count_responses_tokens(const Field& body, const Front& front);

// The model knows only functions with flat names. A custom tool, whose input is free text, is a
// function with this one string argument.
inline constexpr const char* kCustomToolArgument = "input";

// A tool as the client knows it.
struct ResponsesTool {
  std::string name;
  std::string name_space;  // Empty if it is in none.
  bool is_custom = false;
};
using ResponsesTools = std::map<std::string, ResponsesTool>;  // By the name that the model calls.

// `body` has been checked. A response repeats some of its fields.
std::unique_ptr<ReplyWriter> make_responses_writer(const Field& body, std::string id,
                                                   ResponsesTools tools, bool packs_reasoning,
                                                   Front& front);

}  // namespace lockstep
