#include "text/reply.h"

#include "base/error.h"

namespace lockstep {

void Reply::append(const ReplyDelta& delta) {
  switch (delta.kind) {
    case ReplyDelta::Kind::kContent:
      content += delta.text;
      break;
    case ReplyDelta::Kind::kReasoning:
      reasoning += delta.text;
      break;
    case ReplyDelta::Kind::kToolName:
      LOCKSTEP_CHECK(delta.tool_index == std::ssize(tool_calls));
      tool_calls.push_back({.name = delta.text, .id = delta.call_id});
      break;
    case ReplyDelta::Kind::kToolArguments:
      LOCKSTEP_CHECK(delta.tool_index + 1 == std::ssize(tool_calls));
      tool_calls.back().arguments += delta.text;
      break;
  }
}

}  // namespace lockstep
