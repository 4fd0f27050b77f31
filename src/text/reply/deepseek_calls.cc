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
        name_ += text;
        return;
      case State::kNameLine: {
        const size_t end = text.find_first_of("\n`{");
        name_ += text.substr(0, end);
        if (end == std::string_view::npos) return;
        begin_arguments();
        text.remove_prefix(end);
        [[fallthrough]];
      }
      case State::kArguments:
        writer_.write_arguments(arguments_.push(text));
    }
  }

  void on_marker(std::string_view marker) override {
    if (marker == kDeepSeekSeparator) {
      if (state_ != State::kBeforeSeparator) return;
      if (fenced_ && trim(name_) == "function") {
        name_.clear();
        state_ = State::kNameLine;
      } else {
        begin_arguments();
      }
      return;
    }
    const bool finished = marker == kDeepSeekCallEnd;
    if (finished && (state_ == State::kBeforeSeparator || state_ == State::kNameLine)) {
      begin_arguments();
    }
    writer_.close_call(finished && is_empty_fence(arguments_.skipped()));
    name_.clear();
    arguments_ = {};
    state_ = marker == kDeepSeekCallBegin ? State::kBeforeSeparator : State::kContent;
    if (marker == kDeepSeekCallBegin) writer_.open_call();
  }

  void begin_arguments() {
    writer_.name_call(name_);
    state_ = State::kArguments;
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
