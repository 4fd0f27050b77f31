#include <ctime>
#include <utility>

#include "api/agents/block_writer.h"
#include "api/agents/packed_reasoning.h"
#include "api/agents/responses.h"

namespace lockstep {
namespace {

// The fields of a request that its response repeats, as JSON members without braces.
std::string repeated_fields(const Field& body) {
  constexpr size_t kMaxBytes = size_t{1}
                               << 20;  // Of each, since it is held as long as the request.
  constexpr std::pair<const char*, const char*> kDefaults[] = {
      {"instructions", "null"},     {"max_output_tokens", "null"},
      {"metadata", "{}"},           {"parallel_tool_calls", "true"},
      {"reasoning", "null"},        {"text", R"({"format":{"type":"text"}})"},
      {"tool_choice", R"("auto")"}, {"tools", "[]"}};
  std::string members;
  JsonWriter json(members);
  for (const auto& [name, otherwise] : kDefaults) {
    const std::string given = body[name].given() ? body[name].dump() : "";
    json.key(name);
    json.copy(given.empty() || given.size() > kMaxBytes ? otherwise : std::string_view(given));
  }
  return members;
}

// The arguments as they are, if the model has not kept to the one that it was offered.
std::string custom_input_of(const std::string& arguments) {
  try {
    return std::string(
        JsonDocument(arguments, "a call").root()[kCustomToolArgument].required_text());
  } catch (const Error&) {
    return arguments;
  }
}

class ResponsesWriter final : public BlockWriter {
 public:
  ResponsesWriter(const Field& body, std::string id, ResponsesTools tools, bool packs_reasoning,
                  Front& front)
      : BlockWriter(front, body["parallel_tool_calls"].boolean().value_or(true)),
        id_(std::move(id)),
        tools_(std::move(tools)),
        repeated_(repeated_fields(body)),
        packs_reasoning_(packs_reasoning) {}

  // The events that end an item and the response each hold its text again.
  size_t bytes_repeated() const override { return 2 * repeated_.size() + 4 * output_bytes(); }

 private:
  using enum OutputBlock::Kind;

  // How the API names the things of one type of item.
  struct ItemNames {
    const char* type;
    const char* id_prefix;
    const char* events;  // Of its text, before ".delta" and ".done".
    const char* text_key;
  };
  static constexpr ItemNames kReasoningItem{"reasoning", "rs", "reasoning_text", "text"};
  static constexpr ItemNames kMessageItem{"message", "msg", "output_text", "text"};
  static constexpr ItemNames kFunctionItem{"function_call", "fc", "function_call_arguments",
                                           "arguments"};
  static constexpr ItemNames kCustomItem{"custom_tool_call", "ctc", "custom_tool_call_input",
                                         "input"};

  void write_start(const ReplySequence& sequence, std::string& events) override {
    append_response(events, "created", sequence, "in_progress");
    append_response(events, "in_progress", sequence, "in_progress");
  }

  void write_block_start(std::string& events) override {
    append_item(events, "output_item.added", /*ended=*/false);
    append_part(events, "content_part.added");
  }

  // A custom tool's input is known once its arguments are whole, and goes out in one piece.
  void write_block_delta(std::string_view text, std::string& events) override {
    if (!is_custom(blocks().back())) append_text(events, "delta", "delta", text);
  }

  void write_block_end(std::string& events) override {
    const OutputBlock& block = blocks().back();
    const std::string text = text_of(block);
    if (is_custom(block)) append_text(events, "delta", "delta", text);
    append_text(events, "done", names_of(block).text_key, text);
    append_part(events, "content_part.done");
    append_item(events, "output_item.done", /*ended=*/true);
  }

  void write_end(const ReplySequence& sequence, std::string& events) override {
    append_response(events, status_of(sequence), sequence, status_of(sequence));
  }

  void write_failure(const ReplySequence& sequence, const std::string& message,
                     std::string& events) override {
    failure_ = message;
    append_response(events, "failed", sequence, "failed");
  }

  void write_reply(JsonWriter& json, const ReplySequence& sequence) const override {
    write_response(json, sequence, status_of(sequence));
  }

  void append_numbered(std::string& events, std::string_view type, const auto& write_members) {
    append_typed_event(events, fmt::format("response.{}", type), [&](JsonWriter& json) {
      json.member("sequence_number", event_count_++);
      write_members(json);
    });
  }

  void append_response(std::string& events, std::string_view type, const ReplySequence& sequence,
                       std::string_view status) {
    append_numbered(events, type, [&](JsonWriter& json) {
      json.object("response", [&] { write_response(json, sequence, status); });
    });
  }

  void append_item(std::string& events, const char* type, bool ended) {
    append_numbered(events, type, [&](JsonWriter& json) {
      json.member("output_index", last_index());
      json.object("item", [&] { write_item(json, last_index(), ended); });
    });
  }

  // Reasoning and a message have one part each, and a call has none.
  void append_part(std::string& events, const char* type) {
    if (blocks().back().kind == kCall) return;
    append_numbered(events, type, [&](JsonWriter& json) {
      write_position(json);
      json.object("part", [&] { write_part(json, blocks().back()); });
    });
  }

  void append_text(std::string& events, const char* suffix, const char* key,
                   std::string_view text) {
    const OutputBlock& block = blocks().back();
    const std::string type = fmt::format("{}.{}", names_of(block).events, suffix);
    append_numbered(events, type, [&](JsonWriter& json) {
      write_position(json);
      json.member(key, text);
      if (block.kind == kText) json.list("logprobs", [] {});
    });
  }

  void write_position(JsonWriter& json) const {
    json.member("item_id", block_id(names_of(blocks().back()).id_prefix, last_index()));
    json.member("output_index", last_index());
    if (blocks().back().kind != kCall) json.member("content_index", 0);
  }

  void write_response(JsonWriter& json, const ReplySequence& sequence,
                      std::string_view status) const {
    json.member("id", id_);
    json.member("object", "response");
    json.member("created_at", created_);
    json.member("status", status);
    json.member("model", front().model().name);
    json.list("output", [&] {
      for (size_t i = 0; i < blocks().size(); ++i) json.object([&] { write_item(json, i, true); });
    });
    const auto write_if = [&](bool applies, const char* name, const auto& write_members) {
      applies ? json.object(name, write_members) : json.member(name, nullptr);
    };
    write_if(status == "failed", "error", [&] {
      json.member("code", "server_error");
      json.member("message", failure_);
    });
    write_if(status == "incomplete", "incomplete_details",
             [&] { json.member("reason", "max_output_tokens"); });
    write_if(status != "in_progress", "usage", [&] { write_usage(json, sequence); });
    json.member("temperature", sequence.spec.request.sampling.temperature);
    json.member("top_p", sequence.spec.request.sampling.top_p);
    json.member("store", false);
    json.member("truncation", "disabled");
    json.raw(repeated_);
  }

  static void write_usage(JsonWriter& json, const ReplySequence& sequence) {
    json.member("input_tokens", sequence.prompt().size());
    json.object("input_tokens_details", [&] {
      json.member("cached_tokens", sequence.cached_tokens);
      json.member("cache_write_tokens", 0);
    });
    json.member("output_tokens", sequence.tokens.size());
    json.object("output_tokens_details",
                [&] { json.member("reasoning_tokens", sequence.reasoning_tokens); });
    json.member("total_tokens", sequence.prompt().size() + sequence.tokens.size());
  }

  void write_item(JsonWriter& json, size_t index, bool ended) const {
    const OutputBlock& block = blocks()[index];
    const ItemNames& names = names_of(block);
    const bool is_whole = block.kind == kCall ? is_json_object(block.text) : !is_cut_short(index);
    json.member("type", names.type);
    json.member("id", block_id(names.id_prefix, index));
    json.member("status", !ended ? "in_progress" : is_whole ? "completed" : "incomplete");
    if (block.kind == kCall) {
      const auto tool = tools_.find(block.name);
      const bool is_known = tool != tools_.end();
      json.member("call_id", block_id("call", index));
      json.member("name", is_known ? tool->second.name : block.name);
      if (is_known && !tool->second.name_space.empty()) {
        json.member("namespace", tool->second.name_space);
      }
      return json.member(names.text_key, text_of(block));
    }
    json.list("content", [&] {
      if (ended) json.object([&] { write_part(json, block); });
    });
    if (block.kind == kText) return json.member("role", "assistant");
    json.list("summary", [] {});
    if (ended && packs_reasoning_) json.member("encrypted_content", pack_reasoning(block.text));
  }

  static void write_part(JsonWriter& json, const OutputBlock& block) {
    json.member("type", block.kind == kText ? "output_text" : "reasoning_text");
    json.member("text", block.text);
    if (block.kind == kText) json.list("annotations", [] {});
  }

  static const char* status_of(const ReplySequence& sequence) {
    if (sequence.ending == FinishReason::kAborted) return "cancelled";
    return sequence.ending == FinishReason::kLength ? "incomplete" : "completed";
  }

  bool is_custom(const OutputBlock& block) const {
    const auto tool = tools_.find(block.name);
    return tool != tools_.end() && tool->second.is_custom;
  }

  const ItemNames& names_of(const OutputBlock& block) const {
    if (block.kind == kCall) return is_custom(block) ? kCustomItem : kFunctionItem;
    return block.kind == kText ? kMessageItem : kReasoningItem;
  }

  std::string text_of(const OutputBlock& block) const {
    return is_custom(block) ? custom_input_of(block.text) : block.text;
  }

  std::string id_;
  ResponsesTools tools_;
  std::string repeated_;
  bool packs_reasoning_;
  int64_t created_ = std::time(nullptr);
  int64_t event_count_ = 0;
  std::string failure_;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_responses_writer(const Field& body, std::string id,
                                                   ResponsesTools tools, bool packs_reasoning,
                                                   Front& front) {
  return std::make_unique<ResponsesWriter>(body, std::move(id), std::move(tools), packs_reasoning,
                                           front);
}

}  // namespace lockstep
