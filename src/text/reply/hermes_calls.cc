// Qwen and Hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>, members in any order.

#include <cstdint>
#include <string>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/json_text.h"
#include "text/reply/markup.h"
#include "text/utf8.h"

namespace lockstep::reply {
namespace {

constexpr std::string_view kHermesMarkers[] = {kHermesCallBegin, kHermesCallEnd};

class HermesReader final : public CallReader {
 public:
  explicit HermesReader(DeltaWriter& writer) : CallReader(kHermesMarkers, writer) {}

 private:
  enum class State : uint8_t { kContent, kAfterTag, kObject, kAfterObject };

  // The call being read.
  struct Call {
    std::string text;
    JsonNesting nesting;
    std::string key;
    std::string token;  // The key or value being read, unless it is streamed.
    bool streaming = false;
  };

  void on_text(std::string_view text) override {
    if (state_ == State::kAfterTag) text = find_object(text);
    while (state_ == State::kObject && !text.empty()) {
      read_object_byte(text[0]);
      text.remove_prefix(1);
    }
    if (state_ == State::kContent) writer_.write_prose(text);
  }

  void on_marker(std::string_view marker) override {
    // These tags are ordinary text too, as in an argument that holds a chat template.
    if (state_ == State::kObject && call_.nesting.in_string()) {
      on_text(marker);
      return;
    }
    if (state_ == State::kAfterTag) give_tag_back();
    if (state_ == State::kObject) end_call(false);
    if (marker == kHermesCallBegin) {
      call_ = {};
      state_ = State::kAfterTag;
    } else if (std::exchange(state_, State::kContent) == State::kContent) {
      writer_.write_prose(marker);
    }
  }

  // Only an object makes the tag a call; otherwise the model is talking about the tag.
  std::string_view find_object(std::string_view text) {
    const std::string_view rest = trim_start(text);
    call_.text += text.substr(0, text.size() - rest.size());
    if (rest.starts_with('{')) {
      writer_.open_call();
      state_ = State::kObject;
    } else if (!rest.empty()) {
      give_tag_back();
    }
    return rest;
  }

  void give_tag_back() {
    writer_.write_prose(std::string(kHermesCallBegin) + call_.text);
    state_ = State::kContent;
  }

  void read_object_byte(char byte) {
    call_.text += byte;
    const bool outer = call_.nesting.depth() == 1 && !call_.nesting.in_string();
    const bool opens = call_.nesting.depth() == 0;
    call_.nesting.feed(byte);
    if (opens) return;
    if (outer && byte == '{' && is_arguments_key()) call_.streaming = true;

    if (call_.streaming) {
      writer_.write_arguments(std::string_view(&byte, 1));
      call_.streaming = call_.nesting.depth() > 1;
    } else if (outer && byte == ':') {
      call_.key = parse_json_string(std::exchange(call_.token, {})).value_or("");
    } else if (outer && (byte == ',' || call_.nesting.depth() == 0)) {
      end_member();
      if (call_.nesting.depth() == 0) end_call(true);
    } else {
      call_.token += byte;
    }
  }

  bool is_arguments_key() const { return call_.key == "arguments" || call_.key == "parameters"; }

  void end_member() {
    const std::string value(trim(call_.token));
    if (call_.key == "name") writer_.name_call(parse_json_string(value).value_or(""));
    // Arguments sometimes come as a string that holds the object.
    if (is_arguments_key() && value != "null") {
      writer_.write_arguments(parse_json_string(value).value_or(value));
    }
    call_.key.clear();
    call_.token.clear();
  }

  void end_call(bool finished) {
    if (!writer_.call_is_named()) writer_.write_prose(call_.text);
    writer_.close_call(finished);
    state_ = State::kAfterObject;
  }

  State state_ = State::kContent;
  Call call_;
};

}  // namespace

std::unique_ptr<CallReader> make_hermes_reader(DeltaWriter& writer) {
  return std::make_unique<HermesReader>(writer);
}

}  // namespace lockstep::reply
