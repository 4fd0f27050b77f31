// DeepSeek-V3.2 and V4: an invoke element for each call, and in it a parameter element for each
// argument. The arguments are rewritten as a JSON object while they arrive.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "base/error.h"
#include "text/reply/call_reader.h"
#include "text/reply/json_text.h"
#include "text/reply/markup.h"
#include "text/utf8.h"

namespace lockstep::reply {
namespace {

constexpr std::string_view kDsmlMarkers[] = {
    kDsmlCallsBegin,  kDsmlCallsEnd,  kDsmlV4CallsBegin,   kDsmlV4CallsEnd,
    kDsmlInvokeBegin, kDsmlInvokeEnd, kDsmlParameterBegin, kDsmlParameterEnd};

// Removes the attribute from `tag`, and returns its value.
std::optional<std::string> take_attribute(std::string& tag, std::string_view name) {
  const std::string opening = fmt::format("{}=\"", name);
  const size_t begin = tag.find(opening);
  if (begin == std::string::npos) return std::nullopt;
  const size_t first = begin + opening.size();
  const size_t end = std::min(tag.find('"', first), tag.size());
  std::string value = tag.substr(first, end - first);
  tag.erase(begin, end + 1 - begin);
  return value;
}

class DsmlReader final : public CallReader {
 public:
  explicit DsmlReader(DeltaWriter& writer) : CallReader(kDsmlMarkers, writer) {}

 private:
  enum class State : uint8_t {
    kContent,
    kInvokeTag,
    kInvokeBody,
    kParameterTag,
    kStringValue,
    kJsonValue,
  };

  void on_text(std::string_view text) override {
    switch (state_) {
      case State::kContent:
        writer_.write_prose(text);
        break;
      case State::kInvokeTag:
      case State::kParameterTag:
        read_tag(text);
        break;
      case State::kInvokeBody:
        if (has_parameters_) return writer_.hold(text);
        // The model sometimes writes a JSON object in place of parameter elements.
        writer_.write_arguments(bare_object_.push(text));
        break;
      case State::kStringValue:
        writer_.write_arguments(escape_json(text));
        break;
      case State::kJsonValue:
        pending_ += text;
        break;
    }
  }

  void on_marker(std::string_view marker) override {
    if (marker == kDsmlParameterBegin && state_ == State::kInvokeBody && !bare_object_.began()) {
      writer_.set_aside(writer_.held());
      writer_.drop_held();
      return begin_tag(marker, State::kParameterTag);
    }
    const bool in_value = state_ == State::kStringValue || state_ == State::kJsonValue;
    if (marker == kDsmlParameterEnd && in_value) {
      writer_.write_arguments(state_ == State::kStringValue ? "\"" : json_value());
      state_ = State::kInvokeBody;
      return;
    }
    const bool closes = marker == kDsmlInvokeEnd && writer_.call_is_named();
    end_call(closes && state_ == State::kInvokeBody);
    if (marker == kDsmlInvokeBegin) {
      begin_tag(marker, State::kInvokeTag);
    } else if (marker == kDsmlCallsBegin || marker == kDsmlV4CallsBegin) {
      writer_.open_section(marker);
    } else if (marker == kDsmlCallsEnd || marker == kDsmlV4CallsEnd) {
      writer_.close_section(marker);
    } else if (!closes) {
      writer_.write_prose(marker);
    }
  }

  void end_call(bool finished) override {
    if (state_ == State::kJsonValue) writer_.write_arguments(pending_);
    if (finished && has_parameters_) writer_.write_arguments("}");
    writer_.set_aside(bare_object_.before());
    writer_.set_aside(bare_object_.after());
    writer_.close_call(finished);
    state_ = State::kContent;
    has_parameters_ = false;
    bare_object_ = {};
  }

  // A value that claims to be JSON and is not is most likely a string.
  std::string json_value() const {
    return is_json(pending_) ? std::string(trim(pending_)) : '"' + escape_json(pending_) + '"';
  }

  void begin_tag(std::string_view marker, State state) {
    writer_.hold(marker);
    pending_.clear();
    state_ = state;
  }

  void read_tag(std::string_view text) {
    const size_t end = text.find('>');
    pending_ += text.substr(0, end);
    if (end == std::string_view::npos) return writer_.hold(text);
    writer_.hold(text.substr(0, end + 1));
    state_ == State::kInvokeTag ? begin_invoke() : begin_parameter();
    pending_.clear();
    on_text(text.substr(end + 1));
  }

  void begin_invoke() {
    const bool is_empty_element = pending_.ends_with('/');
    if (is_empty_element) pending_.pop_back();
    writer_.name_call(take_attribute(pending_, "name").value_or(""));
    writer_.set_aside(pending_);
    state_ = State::kInvokeBody;
    if (is_empty_element || !writer_.call_is_named()) end_call(true);
  }

  void begin_parameter() {
    const std::optional<std::string> name = take_attribute(pending_, "name");
    if (!name) return end_call(false);
    const std::string kind = take_attribute(pending_, "string").value_or("false");
    const bool is_string = kind == "true";
    if (!is_string && kind != "false") writer_.set_aside(kind);
    writer_.set_aside(pending_);
    writer_.drop_held();
    writer_.write_arguments(fmt::format("{}\"{}\": {}", has_parameters_ ? ", " : "{",
                                        escape_json(*name), is_string ? "\"" : ""));
    has_parameters_ = true;
    state_ = is_string ? State::kStringValue : State::kJsonValue;
  }

  State state_ = State::kContent;
  std::string pending_;  // The attributes or JSON value being read.
  bool has_parameters_ = false;
  ObjectExtractor bare_object_;
};

}  // namespace

std::unique_ptr<CallReader> make_dsml_reader(DeltaWriter& writer) {
  return std::make_unique<DsmlReader>(writer);
}

}  // namespace lockstep::reply
