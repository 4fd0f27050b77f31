// Kimi:  CALL_BEGIN functions.NAME:INDEX ARGUMENTS_BEGIN {arguments} CALL_END
// That header is also the call's id. The model sometimes leaves out "functions.", or all but INDEX.

#include <cstdint>
#include <string>

#include "text/reply/call_reader.h"
#include "text/reply/json_text.h"
#include "text/reply/markup.h"
#include "text/reply/tool_signatures.h"
#include "text/utf8.h"

namespace lockstep::reply {
namespace {

constexpr std::string_view kKimiMarkers[] = {kKimiCallsBegin, kKimiCallsEnd, kKimiCallBegin,
                                             kKimiArgumentsBegin, kKimiCallEnd};

// Empty if the header is only an index.
std::string_view name_in_header(std::string_view header) {
  const size_t last = header.find_last_not_of("0123456789");
  if (last == std::string_view::npos) return {};
  if (header[last] == ':') header = header.substr(0, last);
  if (header.starts_with(kKimiNamePrefix)) header.remove_prefix(kKimiNamePrefix.size());
  return header;
}

class KimiReader final : public CallReader {
 public:
  KimiReader(const ToolSignatures& tools, DeltaWriter& writer)
      : CallReader(kKimiMarkers, writer), tools_(tools) {}

 private:
  enum class State : uint8_t { kContent, kHeader, kArguments };

  void on_text(std::string_view text) override {
    if (state_ == State::kContent) return writer_.write_prose(text);
    if (!writer_.call_is_named()) writer_.hold(text);
    if (state_ == State::kHeader) {
      header_ += text;
      return;
    }
    const std::string_view fragment = object_.push(text);
    if (!writer_.call_is_named()) unnamed_arguments_ += fragment;
    writer_.write_arguments(fragment);
  }

  void on_marker(std::string_view marker) override {
    if (marker == kKimiArgumentsBegin) {
      if (state_ != State::kHeader) return on_text(marker);
      writer_.hold(marker);
      return begin_arguments();
    }
    if (marker == kKimiCallEnd && state_ == State::kHeader) begin_arguments();
    if (marker == kKimiCallEnd && state_ == State::kArguments && !writer_.call_is_named()) {
      writer_.name_call(tools_.only_function_for(unnamed_arguments_), trim(header_));
    }
    const bool finished = marker == kKimiCallEnd && writer_.call_is_named();
    end_call(finished);
    if (marker == kKimiCallBegin) {
      writer_.hold(marker);
      state_ = State::kHeader;
    } else if (marker == kKimiCallsBegin) {
      writer_.open_section(marker);
    } else if (marker == kKimiCallsEnd) {
      writer_.close_section(marker);
    } else if (!finished) {
      writer_.write_prose(marker);
    }
  }

  void end_call(bool finished) override {
    writer_.set_aside(object_.before());
    writer_.set_aside(object_.after());
    writer_.close_call(finished);
    header_.clear();
    unnamed_arguments_.clear();
    object_ = {};
    state_ = State::kContent;
  }

  void begin_arguments() {
    writer_.name_call(name_in_header(trim(header_)), trim(header_));
    state_ = State::kArguments;
  }

  const ToolSignatures& tools_;
  State state_ = State::kContent;
  std::string header_;
  std::string unnamed_arguments_;  // They may show which function is meant.
  ObjectExtractor object_;
};

}  // namespace

std::unique_ptr<CallReader> make_kimi_reader(const ToolSignatures& tools, DeltaWriter& writer) {
  return std::make_unique<KimiReader>(tools, writer);
}

}  // namespace lockstep::reply
