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
  enum class State : uint8_t { kContent, kName, kKey, kAfterKey, kValue, kBetweenArguments };

  void on_text(std::string_view text) override {
    if (state_ == State::kContent) return writer_.write_prose(text);
    if (state_ == State::kValue && is_surely_string()) {
      return writer_.write_arguments(escape_json(text));
    }
    pending_ += text;
    if (state_ != State::kValue) writer_.hold(text);
  }

  void on_marker(std::string_view marker) override {
    // A value may quote any marker but its own end.
    if (state_ == State::kValue && marker != kGlmValueEnd) return on_text(marker);
    if (state_ == State::kName && (marker == kGlmKeyBegin || marker == kHermesCallEnd)) read_name();
    const bool between_arguments = state_ == State::kBetweenArguments;
    if (marker == kGlmKeyBegin && between_arguments) {
      set_gap_aside();
      writer_.hold(marker);
      state_ = State::kKey;
    } else if (marker == kGlmKeyEnd && state_ == State::kKey) {
      writer_.drop_held();
      begin_argument(trim(pending_));
      state_ = State::kAfterKey;
    } else if (marker == kGlmValueBegin && state_ == State::kAfterKey) {
      set_gap_aside();
      state_ = State::kValue;
    } else if (state_ == State::kValue) {
      writer_.write_arguments(is_surely_string() ? "\"" : held_value());
      state_ = State::kBetweenArguments;
    } else {
      const bool closes = marker == kHermesCallEnd && writer_.call_is_named();
      end_call(closes && between_arguments);
      if (marker == kHermesCallBegin) {
        writer_.hold(marker);
        state_ = State::kName;
      } else if (!closes) {
        writer_.write_prose(marker);
      }
    }
    pending_.clear();
  }

  void end_call(bool finished) override {
    if (state_ == State::kValue) writer_.write_arguments(pending_);
    if (finished && has_arguments_) writer_.write_arguments("}");
    writer_.close_call(finished);
    has_arguments_ = false;
    state_ = State::kContent;
  }

  // Several words are the model talking about the tag, unless a function has that name.
  void read_name() {
    function_ = trim(pending_);
    if (function_.find_first_of(" \n") == std::string::npos || tools_.has(function_)) {
      writer_.name_call(function_);
    }
    if (writer_.call_is_named()) state_ = State::kBetweenArguments;
    pending_.clear();
  }

  // For the text between two elements.
  void set_gap_aside() {
    writer_.set_aside(pending_);
    writer_.drop_held();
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
  std::string pending_;          // The text since the last marker.
  ToolSignatures::Types types_;  // Of the value.
  bool has_arguments_ = false;
};

}  // namespace

std::unique_ptr<CallReader> make_glm_reader(const ToolSignatures& tools, DeltaWriter& writer) {
  return std::make_unique<GlmReader>(tools, writer);
}

}  // namespace lockstep::reply
