#include "text/reply/call_reader.h"

#include "text/reply/tool_signatures.h"
#include "text/utf8.h"

namespace lockstep::reply {

void CallReader::push(std::string_view text) {
  scanner_.append(text);
  while (true) {
    const auto [before, marker] = scanner_.next();
    on_text(before);
    if (marker.empty()) return;
    on_marker(marker);
  }
}

void CallReader::push_as_content(std::string_view text) {
  scanner_.append(text);
  writer_.write_prose(scanner_.take_rest());
}

void CallReader::finish() {
  if (!is_inside_marker()) on_text(scanner_.rest());
  end_call(false);
}

bool CallReader::is_inside_marker() const {
  // A reply may well end in "<", but DeepSeek's bar appears only in markup.
  return writer_.has_calls() && contains(scanner_.rest(), "｜");
}

std::unique_ptr<CallReader> make_call_reader(const ReplyFormat& format, DeltaWriter& writer) {
  static const ToolSignatures kNoTools;
  const ToolSignatures& tools = format.tools ? *format.tools : kNoTools;
  const ToolCallParser parser = format.tool_calls;
  switch (parser) {
    case ToolCallParser::kDeepSeekV3:
    case ToolCallParser::kDeepSeekV31:
      return make_deepseek_reader(parser == ToolCallParser::kDeepSeekV3, writer);
    case ToolCallParser::kDeepSeekV32:
    case ToolCallParser::kDeepSeekV4:
      return make_dsml_reader(writer);
    case ToolCallParser::kHermes:
    case ToolCallParser::kGranite:
      return make_json_reader(parser == ToolCallParser::kGranite, writer);
    case ToolCallParser::kGlm:
      return make_glm_reader(tools, writer);
    case ToolCallParser::kKimi:
      return make_kimi_reader(tools, writer);
    case ToolCallParser::kNone:
      break;
  }
  return nullptr;
}

}  // namespace lockstep::reply
