// GLM:  <tool_call> name, then for each argument
// <arg_key>key</arg_key><arg_value>value</arg_value>, and </tool_call>. A string stands bare and
// any other value as JSON, so only the function's schema tells "7" from 7. The arguments are
// rewritten as a JSON object while they arrive.

#include <cstdint>
#include <string>

#include "base/error.h"
#include "text/reply/call_reader.h"
#include "text/reply/json_text.h"
#include "text/reply/markup.h"
#include "text/reply/tool_signatures.h"
#include "text/utf8.h"

namespace lockstep::reply {
namespace {

constexpr std::string_view kGlmMarkers[] = {kHermesCallBegin, kHermesCallEnd, kGlmKeyBegin,
                                            kGlmKeyEnd,       kGlmValueBegin, kGlmValueEnd};

class GlmReader final : public CallReader {
 public:
  GlmReader(const ToolSignatures& tools, DeltaWriter& writer)
      : CallReader(kGlmMarkers, writer), tools_(tools) {}

 private:
  enum class State : uint8_t {
    kContent,
    kName,
    kKey,
    kAfterKey,
    kValue,
    kAfterValue,
    kMalformed,  // Skips the rest of the call, whose arguments stay unclosed.
  };

  void on_text(std::string_view text) override {
    if (state_ == State::kContent) {
      writer_.write_prose(text);
    } else if (state_ == State::kValue && is_surely_string()) {
      writer_.write_arguments(escape_json(text));
    } else if (state_ == State::kName || state_ == State::kKey || state_ == State::kValue) {
      pending_ += text;
    }
  }

  void on_marker(std::string_view marker) override {
    // A value may quote any marker but its own end.
    const bool quoted = state_ == State::kValue && marker != kGlmValueEnd;
    if (quoted || (state_ == State::kContent && marker != kHermesCallBegin)) return on_text(marker);
    if (state_ == State::kName && marker != kHermesCallBegin) {
      function_ = trim(pending_);
      writer_.name_call(function_);
    }
    state_ = state_after(marker);
    pending_.clear();
  }

  State state_after(std::string_view marker) {
    const bool between_arguments = state_ == State::kName || state_ == State::kAfterValue;
    if (marker == kHermesCallBegin) {
      writer_.open_call();
      has_arguments_ = false;
      return State::kName;
    }
    if (marker == kHermesCallEnd) {
      if (state_ == State::kAfterValue) writer_.write_arguments("}");
      writer_.close_call(between_arguments);
      return State::kContent;
    }
    if (marker == kGlmKeyBegin && between_arguments) return State::kKey;
    if (marker == kGlmKeyEnd && state_ == State::kKey) {
      begin_argument(trim(pending_));
      return State::kAfterKey;
    }
    if (marker == kGlmValueBegin && state_ == State::kAfterKey) return State::kValue;
    if (state_ != State::kValue) return State::kMalformed;
    writer_.write_arguments(is_surely_string() ? "\"" : held_value());
    return State::kAfterValue;
  }

  void begin_argument(std::string_view key) {
    types_ = tools_.types_of(function_, key);
    writer_.write_arguments(fmt::format("{}\"{}\": {}", has_arguments_ ? ", " : "{",
                                        escape_json(key), is_surely_string() ? "\"" : ""));
    has_arguments_ = true;
  }

  bool is_surely_string() const { return types_[ToolSignatures::kString] && types_.count() == 1; }

  // Where a string is allowed, the text is one unless it is JSON of another allowed type.
  std::string held_value() const {
    if (is_json(pending_)) {
      const ToolSignatures::Type type = ToolSignatures::type_of_json(pending_);
      if (!types_[ToolSignatures::kString] || (type != ToolSignatures::kString && types_[type])) {
        return std::string(trim(pending_));
      }
    }
    return '"' + escape_json(pending_) + '"';
  }

  const ToolSignatures& tools_;
  State state_ = State::kContent;
  std::string function_;
  std::string pending_;          // The name, key or value being read.
  ToolSignatures::Types types_;  // Of the value.
  bool has_arguments_ = false;
};

}  // namespace

std::unique_ptr<CallReader> make_glm_reader(const ToolSignatures& tools, DeltaWriter& writer) {
  return std::make_unique<GlmReader>(tools, writer);
}

}  // namespace lockstep::reply
