#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"
#include "text/reply.h"
#include "text/reply/call_reader.h"
#include "text/reply/reasoning.h"
#include "text/reply_format.h"
#include "text/stop_strings.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace lockstep {

// Where a reply's reasoning goes.
enum class ReasoningOutput : uint8_t {
  kSeparate,
  kInContent,  // Before the answer, with its tags.
  kOmitted,
};

struct ReplyOptions {
  StopStrings stop;                 // They apply to the answer, and not to the reasoning.
  bool keep_stop = false;           // Leave the matched stop string in the text.
  bool skip_special_tokens = true;  // Those that are the format's markup still reach its parsers.
  ReplyFormat format;
  bool calls_or_content = false;  // Once content has begun, the markup of calls is content too.
  ReasoningOutput reasoning_output = ReasoningOutput::kSeparate;
};

// Turns one sequence's tokens into deltas, for streamed and whole replies alike:
// tokens -> text -> reasoning -> stop strings -> tool calls. It holds back only what may yet turn
// out to be part of a character, a stop string or markup. Every stage is linear in the text.
class ReplyDecoder {
 public:
  // `tokenizer` must outlive the decoder.
  ReplyDecoder(const Tokenizer& tokenizer, ReplyOptions options);
  ReplyDecoder(const ReplyDecoder&) = delete;  // calls_ refers to writer_.

  // Appends to `deltas`, growing its last entry if that is on the same channel. Returns false if
  // this token completed a stop string: it is then the reply's last, and the caller drops later
  // tokens with their logprobs. Do not push a stop token unless its text is wanted.
  bool push(Token token, std::vector<ReplyDelta>& deltas);

  // Releases what was held back. Call it once, however the reply ended. That text may still
  // complete a stop string.
  void finish(std::vector<ReplyDelta>& deltas);

  const std::optional<std::string>& matched_stop() const { return stops_.matched(); }
  int32_t reasoning_tokens() const { return reasoning_tokens_; }  // Of those pushed, with the tags.
  bool is_reasoning() const { return reasoning_.began() && !reasoning_.ended(); }

  // After finish(): the reply has tool calls and each is complete, with a JSON object as its
  // arguments. Only then is "tool_calls" its finish reason.
  bool made_tool_calls() const { return writer_.made_tool_calls(); }

 private:
  std::string_view visible_bytes(Token token) const;
  void write(const reply::ReasoningSplitter::Parts& parts);
  void write_answer(std::string_view text);

  const Tokenizer& tokenizer_;
  const ReplyOptions options_;
  int32_t tokens_ = 0;
  int32_t reasoning_tokens_ = 0;

  Utf8Stream characters_;
  reply::ReasoningSplitter reasoning_;
  StopScanner stops_;
  reply::DeltaWriter writer_;
  std::unique_ptr<reply::CallReader> calls_;  // Null if the reply can have none.
};

}  // namespace lockstep
