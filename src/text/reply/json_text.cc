#include "text/reply/json_text.h"

#include <algorithm>

#include "base/json.h"
#include "text/utf8.h"

namespace lockstep::reply {

void JsonNesting::feed(char byte) {
  if (escaped_) {
    escaped_ = false;
  } else if (byte == '"') {
    in_string_ = !in_string_;
  } else if (in_string_) {
    escaped_ = byte == '\\';
  } else if (byte == '{' || byte == '[') {
    ++depth_;
  } else if (byte == '}' || byte == ']') {
    --depth_;
  }
}

std::string_view ObjectExtractor::push(std::string_view text) {
  size_t size = 0;
  if (!began_) {
    const size_t begin = std::min(text.find('{'), text.size());
    before_ += text.substr(0, begin);
    text.remove_prefix(begin);
    if (text.empty()) return text;
    began_ = true;
    nesting_.feed(text[size++]);
  }
  while (size < text.size() && nesting_.depth() > 0) nesting_.feed(text[size++]);
  after_ += text.substr(size);
  return text.substr(0, size);
}

bool is_json(std::string_view text) {
  // The library takes a zero byte for the end of the text.
  return text.find('\0') == std::string_view::npos && Json::accept(text);
}

std::string escape_json(std::string_view text) {
  const std::string quoted = dump_json(text);
  return quoted.substr(1, quoted.size() - 2);
}

std::optional<std::string> parse_json_string(std::string_view json) {
  if (!trim(json).starts_with('"') || !is_json(json)) return std::nullopt;
  return parse_json(json, "a string").get<std::string>();
}

}  // namespace lockstep::reply
