#include "text/reply/delta_writer.h"

#include <utility>

#include "text/reply/json_text.h"
#include "text/utf8.h"

namespace lockstep::reply {
namespace {

using Kind = ReplyDelta::Kind;

void append_delta(std::vector<ReplyDelta>& deltas, ReplyDelta delta) {
  if (!deltas.empty() && deltas.back().kind == delta.kind &&
      deltas.back().tool_index == delta.tool_index) {
    deltas.back().text += delta.text;
  } else {
    deltas.push_back(std::move(delta));
  }
}

}  // namespace

void DeltaWriter::write(Kind kind, std::string_view text) {
  if (text.empty()) return;
  const bool of_call = kind == Kind::kToolName || kind == Kind::kToolArguments;
  append_delta(deltas_, {kind, std::string(text), of_call ? calls_ - 1 : 0});
}

void DeltaWriter::write_prose(std::string_view text) {
  if (has_calls() && !has_prose_) text = trim_start(text);
  const std::string_view body = trim_end(text);
  if (!body.empty()) {
    write(Kind::kContent, std::exchange(padding_, {}).append(body));
    has_prose_ = true;
  }
  padding_ += text.substr(body.size());
}

void DeltaWriter::close_section(std::string_view marker) {
  if (!has_calls()) write_prose(marker);
}

void DeltaWriter::name_call(std::string_view name, std::string_view id) {
  name = trim(name);
  if (named_ || name.empty()) return;
  named_ = true;
  ++calls_;
  write(Kind::kToolName, name);
  deltas_.back().call_id = id;
  write(Kind::kToolArguments, arguments_);
  padding_.clear();
  held_.clear();
}

void DeltaWriter::write_arguments(std::string_view fragment) {
  arguments_ += fragment;
  if (named_) write(Kind::kToolArguments, fragment);
}

void DeltaWriter::set_aside(std::string_view text) {
  if (!trim(text).empty()) aside_ += text;
}

void DeltaWriter::close_call(bool finished) {
  if (named_) {
    set_aside(held_);
    // Text that was set aside may have been meant as the arguments.
    if (finished && arguments_.empty() && aside_.empty()) write_arguments("{}");
    if (!arguments_.starts_with('{') || !is_json(arguments_)) any_incomplete_ = true;
  }
  write_prose(named_ ? aside_ : held_);
  named_ = false;
  arguments_.clear();
  held_.clear();
  aside_.clear();
}

void DeltaWriter::finish() {
  if (!has_calls()) write(Kind::kContent, padding_);
}

void DeltaWriter::move_to(std::vector<ReplyDelta>& deltas) {
  for (ReplyDelta& delta : deltas_) append_delta(deltas, std::move(delta));
  deltas_.clear();
}

}  // namespace lockstep::reply
