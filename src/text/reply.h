#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

// One piece of a reply, on one channel.
struct ReplyDelta {
  enum class Kind : uint8_t {
    kContent,
    kReasoning,
    kToolName,       // Opens a call; `text` is the function's whole name.
    kToolArguments,  // The next fragment of the open call's JSON arguments.
  };

  Kind kind = Kind::kContent;
  std::string text;        // Valid UTF-8, never empty.
  int32_t tool_index = 0;  // Counts the reply's calls from 0.
  std::string call_id;     // With kToolName, if the model has written one.
};

struct ToolCall {
  std::string name;
  std::string arguments;
  std::string id;  // Empty unless the model has written one.

  bool operator==(const ToolCall&) const = default;
};

// A whole reply is its deltas, joined.
struct Reply {
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;

  void append(const ReplyDelta& delta);
  bool operator==(const Reply&) const = default;
};

}  // namespace lockstep
