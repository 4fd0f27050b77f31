#pragma once

#include <memory>
#include <string>

#include "api/field.h"
#include "api/grammar/format.h"

// The fields of a request that constrain its output. Everything here throws input errors.
namespace lockstep::grammar {

struct Source {
  std::string field;  // The path of the field that asked for it.
  Format format;
};

// `response_format`, or whichever of SGLang's and vLLM's fields `fields` has; null for free text.
std::shared_ptr<const Source> read_answer_format(const Field& fields);

// The grammar of a chat's whole reply: its reasoning, then `answer` or the calls that `tool_choice`
// asks for, or free text in which calls keep to their schemas, if a tool is strict; else null.
// `body` has been rendered, which checked its tools and gave `markup`.
std::shared_ptr<const Source> read_chat_format(const Field& body, const ReplyFormat& markup,
                                               const Source* answer);

}  // namespace lockstep::grammar
