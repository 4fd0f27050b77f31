#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply.h"

namespace lockstep::reply {

// Collects a reply's deltas, and keeps track of whether its tool calls are complete.
class DeltaWriter {
 public:
  void write(ReplyDelta::Kind kind, std::string_view text);

  // Content among tool calls. White space is held back, and dropped if a call comes next or the
  // reply ends after one.
  void write_prose(std::string_view text);

  // Begins a call, and abandons one that is still open.
  void open_call();
  // A call that never gets a name is never reported.
  void name_call(std::string_view name, std::string_view id = {});
  // Fragments that come before the name wait for it.
  void write_arguments(std::string_view fragment);
  // Ends the open call, if any. `finished` says that the model ended it, so that having no
  // arguments means "{}".
  void close_call(bool finished);

  void finish();
  void move_to(std::vector<ReplyDelta>& deltas);

  bool has_prose() const { return has_prose_; }
  bool call_is_named() const { return named_; }
  bool made_tool_calls() const { return calls_ > 0 && !any_incomplete_; }

 private:
  std::vector<ReplyDelta> deltas_;
  std::string held_space_;
  bool has_prose_ = false;
  bool after_call_ = false;

  int32_t calls_ = 0;
  bool open_ = false;
  bool named_ = false;
  std::string arguments_;
  bool any_incomplete_ = false;
};

}  // namespace lockstep::reply
