#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "text/reply/delta_writer.h"
#include "text/reply/marker_scanner.h"
#include "text/reply_format.h"

namespace lockstep::reply {

// Separates an answer's tool calls from its content. A format is a state machine over markers and
// text. Its output may not depend on how the text between two markers is cut up.
class CallReader {
 public:
  virtual ~CallReader() = default;

  void push(std::string_view text);
  void push_as_content(std::string_view text);  // With all that is held back.
  void finish();

  bool is_markup(std::string_view text) const { return scanner_.is_markup(text); }

  // Whether the text so far has a call, and ends partway through what can only be a marker.
  bool is_inside_marker() const;

 protected:
  // `writer` must outlive the reader.
  CallReader(std::span<const std::string_view> markers, DeltaWriter& writer)
      : writer_(writer), scanner_(markers) {}

  virtual void on_text(std::string_view text) = 0;
  virtual void on_marker(std::string_view marker) = 0;
  // Closes the open call, if any, and goes back to reading content. `finished` says that the model
  // ended the call where it may.
  virtual void end_call(bool finished) = 0;

  DeltaWriter& writer_;

 private:
  MarkerScanner scanner_;
};

// `fenced` is the form of V3 and R1; V3.1 has neither the word "function" nor a code fence.
std::unique_ptr<CallReader> make_deepseek_reader(bool fenced, DeltaWriter& writer);
std::unique_ptr<CallReader> make_dsml_reader(DeltaWriter& writer);
// `listed` is the form of Granite 3: one tag, and a JSON list of all calls.
std::unique_ptr<CallReader> make_json_reader(bool listed, DeltaWriter& writer);
// `tools` outlives these two.
std::unique_ptr<CallReader> make_glm_reader(const ToolSignatures& tools, DeltaWriter& writer);
std::unique_ptr<CallReader> make_kimi_reader(const ToolSignatures& tools, DeltaWriter& writer);

// Null for ToolCallParser::kNone. `format` outlives it.
std::unique_ptr<CallReader> make_call_reader(const ReplyFormat& format, DeltaWriter& writer);

}  // namespace lockstep::reply
