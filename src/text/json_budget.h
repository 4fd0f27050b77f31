#pragma once

#include <cstdint>
#include <string_view>

#include "base/json_fwd.h"

namespace lockstep {

// Bounds the memory that a client's JSON takes once it is parsed. For a text such as "[{},{},...]"
// that is twenty times its size. The bytes of strings do not count, since the text bounds them.
class JsonBudget {
 public:
  // For a request that is mostly token ids, and for a chat, whose values are copied several times.
  static constexpr int64_t kPromptBytes = int64_t{128} << 20;
  static constexpr int64_t kChatBytes = int64_t{32} << 20;

  explicit JsonBudget(int64_t bytes) : limit_(bytes) {}

  // As parse_json(). Throws an input error, before it builds anything, once all the texts that it
  // was given need more than the budget.
  Json parse(std::string_view text, std::string_view source);

 private:
  int64_t limit_;
  int64_t spent_ = 0;
};

}  // namespace lockstep
