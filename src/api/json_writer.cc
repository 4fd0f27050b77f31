#include "api/json_writer.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>

#include "text/utf8.h"

namespace lockstep {
namespace {

// A whole number keeps its ".0", since clients check that a logprob is a float.
void write_real(JsonWriter& json, std::floating_point auto number) {
  if (!std::isfinite(number)) return json.value(nullptr);
  char buffer[32];
  std::string digits(buffer, std::to_chars(buffer, std::end(buffer), number).ptr);
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  json.raw(digits);
}

// U+0085, U+2028 and U+2029 are legal in JSON, but Python's splitlines() ends a line at each, and
// clients that use it would cut an event in two.
bool needs_escape(char32_t character) {
  return character < 0x20 || character == 0x85 || character == 0x2028 || character == 0x2029;
}

void append_escaped(std::string& out, std::string_view text) {
  for (size_t end = 0; end < text.size();) {
    const size_t begin = end;
    const char32_t character = next_character(text, end);
    if (character == '\n') {
      out += "\\n";
    } else if (needs_escape(character)) {
      out += fmt::format("\\u{:04x}", static_cast<uint32_t>(character));
    } else {
      if (character == '"' || character == '\\') out += '\\';
      out += text.substr(begin, end - begin);
    }
  }
}

}  // namespace

void JsonWriter::raw(std::string_view json) {
  if (out_.size() > start_ && out_.back() != '{' && out_.back() != '[' && out_.back() != ':') {
    out_ += ',';
  }
  out_ += json;
}

void JsonWriter::copy(std::string_view json) {
  raw("");
  for (size_t end = 0; end < json.size();) {
    const size_t begin = end;
    const char32_t character = next_character(json, end);
    if (needs_escape(character)) {
      out_ += fmt::format("\\u{:04x}", static_cast<uint32_t>(character));
    } else {
      out_ += json.substr(begin, end - begin);
    }
  }
}

void JsonWriter::key(std::string_view name) {
  value(name);
  out_ += ':';
}

void JsonWriter::value(std::string_view text) {
  raw("\"");
  is_utf8(text) ? append_escaped(out_, text) : append_escaped(out_, repair_utf8(text));
  out_ += '"';
}

void JsonWriter::value(float number) {
  write_real(*this, number);
}

void JsonWriter::value(double number) {
  write_real(*this, number);
}

void JsonWriter::value(std::span<const Token> tokens) {
  list([&] {
    for (const Token token : tokens) integer(token);
  });
}

void JsonWriter::integer(int64_t number) {
  char digits[24];
  raw({digits, std::to_chars(digits, std::end(digits), number).ptr});
}

}  // namespace lockstep
