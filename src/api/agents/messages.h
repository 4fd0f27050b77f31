#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "api/completion_request.h"

// Anthropic's Messages API: /v1/messages and its count_tokens.
namespace lockstep {

CompletionRequest read_messages_request(const Field& body, Front& front);
std::string count_messages_tokens(const Field& body, const Front& front);

// What a request says about the shape of its reply.
struct MessagesOptions {
  std::string id;
  int32_t max_tokens = 0;  // As the client gave it.
  bool several_calls = true;
  bool shows_thinking = true;  // Otherwise the reasoning travels in the signature.
};

std::unique_ptr<ReplyWriter> make_messages_writer(MessagesOptions options, Front& front);

}  // namespace lockstep
