#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply.h"

namespace lockstep::reply {

// Collects a reply's deltas, and keeps track of whether its tool calls are complete. Whatever looks
// like a call and is not reported as one becomes content, so no text is lost.
class DeltaWriter {
 public:
  void write(ReplyDelta::Kind kind, std::string_view text);

  // Content among tool calls. White space is held back, and dropped if a call comes next or the
  // reply ends after one.
  void write_prose(std::string_view text);

  // The markers around a group of calls. The first is held back like white space, and the second is
  // content if the reply has had no call.
  void open_section(std::string_view marker) { padding_ += marker; }
  void close_section(std::string_view marker);

  // Keeps text of a call, as the model wrote it, until its meaning is known. A reader holds all of
  // a call that has no name yet. What is still held when the call closes becomes content.
  void hold(std::string_view text) { held_ += text; }
  std::string_view held() const { return held_; }
  void drop_held() { held_.clear(); }

  // Reports the open call, and drops what is held. A blank name or a second one does nothing.
  void name_call(std::string_view name, std::string_view id = {});
  // Fragments that come before the name wait for it.
  void write_arguments(std::string_view fragment);
  // Text inside a call that is no part of it. Unless it is blank, it follows the call as content.
  void set_aside(std::string_view text);
  // Ends the open call, if any. `finished` says that the model ended it, so that having no
  // arguments means "{}".
  void close_call(bool finished);

  void finish();
  void move_to(std::vector<ReplyDelta>& deltas);

  bool has_prose() const { return has_prose_; }
  bool has_calls() const { return calls_ > 0; }
  bool call_is_named() const { return named_; }
  bool made_tool_calls() const { return has_calls() && !any_incomplete_; }

 private:
  std::vector<ReplyDelta> deltas_;
  std::string padding_;  // It is content only if no call comes next.
  bool has_prose_ = false;
  int32_t calls_ = 0;
  bool any_incomplete_ = false;

  // Of the open call.
  bool named_ = false;
  std::string arguments_;
  std::string held_;
  std::string aside_;
};

}  // namespace lockstep::reply
