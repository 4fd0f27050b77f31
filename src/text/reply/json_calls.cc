// Calls that are JSON objects with the members "name" and "arguments", in any order.
// Qwen and Hermes:  <tool_call>{...}</tool_call>, for each call
// Granite 3:        <|tool_call|>[{...}, {...}]; 3.1 often spells the tag <tool_call>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/json_text.h"
#include "text/reply/markup.h"
#include "text/utf8.h"

namespace lockstep::reply {
namespace {

constexpr std::string_view kHermesMarkers[] = {kHermesCallBegin, kHermesCallEnd};
constexpr std::string_view kGraniteMarkers[] = {kGraniteCallsBegin, kHermesCallBegin};

class JsonCallReader final : public CallReader {
 public:
  JsonCallReader(bool listed, DeltaWriter& writer)
      : CallReader(listed ? kGraniteMarkers : kHermesMarkers, writer), listed_(listed) {}

 private:
  enum class State : uint8_t { kContent, kAfterTag, kObject, kAfterObject };

  // The call being read.
  struct Call {
    JsonNesting nesting;
    std::string member;  // As the model wrote it, but for what was streamed.
    std::optional<std::string> key;
    std::string token;  // The key or value being read, unless it is streamed.
    bool streaming = false;
  };

  void on_text(std::string_view text) override {
    if (state_ == State::kAfterTag) text = find_first_object(text);
    while (!text.empty() && (state_ == State::kObject || (listed_ && is_after_object()))) {
      if (is_after_object()) {
        text = find_next_object(text);
      } else {
        read_object_byte(text[0]);
        text.remove_prefix(1);
      }
    }
    if (is_after_object()) writer_.hold(text);
    if (state_ == State::kContent) writer_.write_prose(text);
  }

  bool is_after_object() const { return state_ == State::kAfterObject; }

  void on_marker(std::string_view marker) override {
    // These tags are ordinary text too, as in an argument that holds a chat template.
    if (state_ == State::kObject && call_.nesting.in_string()) return on_text(marker);
    const bool closes = marker == kHermesCallEnd && (is_after_object() || writer_.call_is_named());
    if (is_after_object() && trim(writer_.held()).empty()) writer_.drop_held();
    if (state_ != State::kAfterTag || !listed_) end_call(false);
    if (marker != kHermesCallEnd) {
      writer_.hold(marker);
      state_ = State::kAfterTag;
    } else if (!closes) {
      writer_.write_prose(marker);
    }
  }

  void end_call(bool finished) override {
    writer_.set_aside(call_.member);
    writer_.close_call(finished);
    call_ = {};
    state_ = State::kContent;
  }

  // Only an object makes the tag a call; otherwise the model is talking about the tag.
  std::string_view find_first_object(std::string_view text) {
    const std::string_view rest = trim_start_if(text, [&](char32_t character) {
      return is_white_space(character) || (listed_ && character == '[');
    });
    writer_.hold(text.substr(0, text.size() - rest.size()));
    if (rest.starts_with('{')) {
      state_ = State::kObject;
    } else if (!rest.empty()) {
      end_call(false);
    }
    return rest;
  }

  // Between two objects of a list, or after the last.
  std::string_view find_next_object(std::string_view text) {
    text = trim_start_if(
        text, [](char32_t character) { return is_white_space(character) || character == ','; });
    if (text.empty()) return text;
    state_ = text.starts_with('{') ? State::kObject : State::kContent;
    if (text.starts_with(']')) text.remove_prefix(1);
    return text;
  }

  void read_object_byte(char byte) {
    if (!writer_.call_is_named()) writer_.hold(std::string_view(&byte, 1));
    const bool outer = call_.nesting.depth() == 1 && !call_.nesting.in_string();
    const bool opens = call_.nesting.depth() == 0;
    call_.nesting.feed(byte);
    if (opens) return;
    if (outer && byte == '{' && is_arguments_key()) {
      call_.streaming = true;
      call_.member = call_.token;
    }

    if (call_.streaming) {
      writer_.write_arguments(std::string_view(&byte, 1));
      call_.streaming = call_.nesting.depth() > 1;
    } else if (outer && (byte == ',' || call_.nesting.depth() == 0)) {
      end_member();
      if (call_.nesting.depth() > 0) return;
      // The end of its object finishes a call, with or without the closing tag.
      const bool is_call = writer_.call_is_named();
      end_call(true);
      if (is_call) state_ = State::kAfterObject;
    } else {
      call_.member += byte;
      if (outer && byte == ':' && !call_.key) {
        call_.key = parse_json_string(std::exchange(call_.token, {})).value_or("");
      } else {
        call_.token += byte;
      }
    }
  }

  bool is_arguments_key() const { return call_.key == "arguments" || call_.key == "parameters"; }

  void end_member() {
    const std::string value(trim(call_.token));
    const std::optional<std::string> string = parse_json_string(value);
    if (call_.key == "name" && string && !writer_.call_is_named()) {
      writer_.name_call(*string);
    } else if (!is_arguments_key()) {
      writer_.set_aside(call_.member);
    } else if (value != "null") {
      // Arguments sometimes come as a string that holds the object.
      writer_.write_arguments(string.value_or(value));
    }
    call_ = {.nesting = call_.nesting};
  }

  bool listed_;
  State state_ = State::kContent;
  Call call_;
};

}  // namespace

std::unique_ptr<CallReader> make_json_reader(bool listed, DeltaWriter& writer) {
  return std::make_unique<JsonCallReader>(listed, writer);
}

}  // namespace lockstep::reply
