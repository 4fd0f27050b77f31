// V3 and R1:  CALL_BEGIN function SEPARATOR name \n```json\n {arguments} \n``` CALL_END
// V3.1:       CALL_BEGIN name SEPARATOR {arguments} CALL_END

#include <cstdint>
#include <string>

#include "text/reply/call_reader.h"
#include "text/reply/json_text.h"
#include "text/reply/markup.h"
#include "text/utf8.h"

namespace lockstep::reply {
namespace {

constexpr std::string_view kDeepSeekMarkers[] = {kDeepSeekCallsBegin, kDeepSeekCallsEnd,
                                                 kDeepSeekCallBegin, kDeepSeekCallEnd,
                                                 kDeepSeekSeparator};

bool is_empty_fence(std::string_view text) {
  text = trim(text);
  if (text.starts_with("```json")) text.remove_prefix(std::string_view("```json").size());
  return text.find_first_not_of("` \n") == std::string_view::npos;
}

class DeepSeekReader final : public CallReader {
 public:
  DeepSeekReader(bool fenced, DeltaWriter& writer)
      : CallReader(kDeepSeekMarkers, writer), fenced_(fenced) {}

 private:
  enum class State : uint8_t { kContent, kBeforeSeparator, kNameLine, kArguments };

  void on_text(std::string_view text) override {
    switch (state_) {
      case State::kContent:
        writer_.write_prose(text);
        return;
      case State::kBeforeSeparator:
        read_name(text);
        return;
      case State::kNameLine: {
        const size_t end = text.find_first_of("\n`{");
        read_name(text.substr(0, end));
        if (end == std::string_view::npos) return;
        begin_arguments();
        on_text(text.substr(end));
        return;
      }
      case State::kArguments:
        writer_.write_arguments(arguments_.push(text));
    }
  }

  void on_marker(std::string_view marker) override {
    if (marker == kDeepSeekSeparator && state_ == State::kArguments) return on_text(marker);
    if (marker == kDeepSeekSeparator && state_ == State::kBeforeSeparator) {
      writer_.hold(marker);
      if (!fenced_ || trim(name_) != "function") return begin_arguments();
      name_.clear();
      state_ = State::kNameLine;
      return;
    }
    if (marker == kDeepSeekCallEnd) writer_.name_call(name_);
    const bool finished = marker == kDeepSeekCallEnd && writer_.call_is_named();
    end_call(finished);
    if (marker == kDeepSeekCallBegin) {
      writer_.hold(marker);
      state_ = State::kBeforeSeparator;
    } else if (marker == kDeepSeekCallsBegin) {
      writer_.open_section(marker);
    } else if (marker == kDeepSeekCallsEnd) {
      writer_.close_section(marker);
    } else if (!finished) {
      writer_.write_prose(marker);
    }
  }

  void end_call(bool finished) override {
    for (const std::string& text : {arguments_.before(), arguments_.after()}) {
      if (!is_empty_fence(text)) writer_.set_aside(text);
    }
    writer_.close_call(finished);
    name_.clear();
    arguments_ = {};
    state_ = State::kContent;
  }

  void read_name(std::string_view text) {
    name_ += text;
    writer_.hold(text);
  }

  void begin_arguments() {
    writer_.name_call(name_);
    state_ = State::kArguments;
    if (!writer_.call_is_named()) end_call(false);
  }

  bool fenced_;
  State state_ = State::kContent;
  std::string name_;
  ObjectExtractor arguments_;
};

}  // namespace

std::unique_ptr<CallReader> make_deepseek_reader(bool fenced, DeltaWriter& writer) {
  return std::make_unique<DeepSeekReader>(fenced, writer);
}

}  // namespace lockstep::reply
