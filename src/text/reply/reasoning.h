#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/reply/marker_scanner.h"
#include "text/reply_format.h"

namespace lockstep::reply {

// Separates the reasoning at the start of a reply from the answer. The line feeds that pad the
// two tags belong to neither; with `verbatim`, they and the tags count as reasoning.
class ReasoningSplitter {
 public:
  struct Parts {
    std::string reasoning;
    std::string answer;
  };

  ReasoningSplitter(const ReplyFormat& format, bool verbatim);

  Parts push(std::string_view text);
  Parts finish();

  bool began() const { return began_; }
  bool ended() const { return state_ >= State::kAfterTag; }
  bool is_markup(std::string_view text) const { return !ended() && scanner_.is_markup(text); }

 private:
  enum class State : uint8_t { kOpening, kReasoning, kAfterTag, kAnswer };

  void add_text(std::string_view text, Parts& parts);
  void add_marker(std::string_view marker, Parts& parts);

  MarkerScanner scanner_;
  State state_;
  bool began_;
  bool verbatim_;
  bool has_reasoning_ = false;
  std::string padding_;  // Held until it is known not to touch a tag.
};

}  // namespace lockstep::reply
