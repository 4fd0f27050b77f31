#pragma once

#include "api/field.h"
#include "api/front.h"
#include "api/job.h"
#include "text/chat.h"

// One reader for each generating route. It throws an input error for anything that the engine
// would refuse, so that a stream never starts with a 200 and then turns out to be a bad request.
// The job does not refer to `body`, but does to `front`.
namespace lockstep {

CompletionRequest read_chat_job(const Field& body, Front& front);
CompletionRequest read_completion_job(const Field& body, Front& front);
CompletionRequest read_generate_job(const Field& body, Front& front);

struct RenderedChat {
  ChatPrompt prompt;
  std::vector<Token> tokens;
};

// The prompt that /v1/chat/completions makes of `body`.
RenderedChat render_chat(const Field& body, const Front& front);

}  // namespace lockstep
