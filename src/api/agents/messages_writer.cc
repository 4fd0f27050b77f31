#include <utility>

#include "api/agents/block_writer.h"
#include "api/agents/messages.h"
#include "api/agents/packed_reasoning.h"
#include "api/http.h"

namespace lockstep {
namespace {

class MessagesWriter final : public BlockWriter {
 public:
  MessagesWriter(MessagesOptions options, Front& front)
      : BlockWriter(front, options.several_calls), options_(std::move(options)) {}

  size_t bytes_repeated() const override {
    return options_.shows_thinking ? 0 : 2 * output_bytes();  // In a signature.
  }

 private:
  using enum OutputBlock::Kind;

  void write_start(const ReplySequence& sequence, std::string& events) override {
    append_typed_event(events, "message_start", [&](JsonWriter& json) {
      json.object("message", [&] { write_message(json, sequence, /*ended=*/false); });
    });
  }

  void write_block_start(std::string& events) override {
    append_block_event(events, "content_block_start", [&](JsonWriter& json) {
      json.object("content_block", [&] { write_block(json, last_index()); });
    });
  }

  void write_block_delta(std::string_view text, std::string& events) override {
    const OutputBlock::Kind kind = blocks().back().kind;
    if (kind == kText) return append_delta(events, "text_delta", "text", text);
    if (kind == kCall) return append_delta(events, "input_json_delta", "partial_json", text);
    if (options_.shows_thinking) append_delta(events, "thinking_delta", "thinking", text);
  }

  void write_block_end(std::string& events) override {
    if (const OutputBlock& block = blocks().back(); block.kind == kReasoning) {
      append_delta(events, "signature_delta", "signature", signature_of(block));
    }
    append_block_event(events, "content_block_stop", [](JsonWriter&) {});
  }

  void write_end(const ReplySequence& sequence, std::string& events) override {
    append_typed_event(events, "message_delta", [&](JsonWriter& json) {
      json.object("delta", [&] { write_stop(json, sequence, /*ended=*/true); });
      write_usage(json, sequence, /*ended=*/true);
    });
    append_typed_event(events, "message_stop", [](JsonWriter&) {});
  }

  void write_failure(const ReplySequence& /*sequence*/, const std::string& message,
                     std::string& events) override {
    events += "event: error\ndata: " + error_json(ErrorFormat::kAnthropic, 503, {message}) + "\n\n";
  }

  void write_reply(JsonWriter& json, const ReplySequence& sequence) const override {
    write_message(json, sequence, /*ended=*/true);
  }

  void append_block_event(std::string& events, const char* type, const auto& write_members) const {
    append_typed_event(events, type, [&](JsonWriter& json) {
      json.member("index", last_index());
      write_members(json);
    });
  }

  void append_delta(std::string& events, const char* type, const char* key,
                    std::string_view text) const {
    append_block_event(events, "content_block_delta", [&](JsonWriter& json) {
      json.object("delta", [&] {
        json.member("type", type);
        json.member(key, text);
      });
    });
  }

  // A short reply may have ended before its stream starts, which then still shows it as open.
  void write_message(JsonWriter& json, const ReplySequence& sequence, bool ended) const {
    json.member("id", options_.id);
    json.member("type", "message");
    json.member("role", "assistant");
    json.member("model", front().model().name);
    json.list("content", [&] {
      for (size_t i = 0; i < blocks().size(); ++i) json.object([&] { write_block(json, i); });
    });
    write_stop(json, sequence, ended);
    write_usage(json, sequence, ended);
  }

  void write_block(JsonWriter& json, size_t index) const {
    const OutputBlock& block = blocks()[index];
    if (block.kind == kText) {
      json.member("type", "text");
      json.member("text", block.text);
    } else if (block.kind == kReasoning) {
      json.member("type", "thinking");
      json.member("thinking", options_.shows_thinking ? std::string_view(block.text) : "");
      json.member("signature", block.text.empty() ? "" : signature_of(block));
    } else {
      json.member("type", "tool_use");
      json.member("id", block_id("toolu", index));
      json.member("name", block.name);
      json.key("input");
      json.raw(is_json_object(block.text) ? std::string_view(block.text) : "{}");
    }
  }

  // Never empty, since clients drop thinking that has none.
  std::string signature_of(const OutputBlock& block) const {
    return pack_reasoning(options_.shows_thinking ? "" : std::string_view(block.text));
  }

  void write_stop(JsonWriter& json, const ReplySequence& sequence, bool ended) const {
    const std::string_view reason = ended ? stop_reason(sequence) : "";
    json.member("stop_reason", unless_empty(reason));
    json.key("stop_sequence");
    reason == "stop_sequence" ? json.value(sequence.matched_stop) : json.value(nullptr);
  }

  // Empty for a reply that was aborted, for which the API has no word.
  std::string_view stop_reason(const ReplySequence& sequence) const {
    if (sequence.ends_in_calls()) return "tool_use";
    if (sequence.ending == FinishReason::kStopToken) return "end_turn";
    if (sequence.ending == FinishReason::kStopString) return "stop_sequence";
    if (sequence.ending == FinishReason::kAborted) return "";
    const int32_t limit = std::min(options_.max_tokens, front().model().requests.max_new_tokens);
    return std::ssize(sequence.tokens) < limit ? "model_context_window_exceeded" : "max_tokens";
  }

  // The prompt's size is the sum of the first three.
  static void write_usage(JsonWriter& json, const ReplySequence& sequence, bool ended) {
    json.object("usage", [&] {
      json.member("input_tokens", std::ssize(sequence.prompt()) - sequence.cached_tokens);
      json.member("cache_read_input_tokens", sequence.cached_tokens);
      json.member("cache_creation_input_tokens", 0);
      json.member("output_tokens", ended ? sequence.tokens.size() : 0);
      if (!ended) return;
      json.object("output_tokens_details",
                  [&] { json.member("thinking_tokens", sequence.reasoning_tokens); });
    });
  }

  MessagesOptions options_;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_messages_writer(MessagesOptions options, Front& front) {
  return std::make_unique<MessagesWriter>(std::move(options), front);
}

}  // namespace lockstep
