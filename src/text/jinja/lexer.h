#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::jinja {

struct Lexeme {
  enum class Kind : uint8_t {
    kText,
    kPrintBegin,  // {{
    kBlockBegin,  // {%
    kTagEnd,      // }} or %}
    kName,
    kString,  // With its escapes resolved.
    kNumber,
    kSymbol,
    kEnd,
  };

  Kind kind = Kind::kEnd;
  std::string text;
  int line = 0;
};

// Drops comments, and the white space that trim_blocks, lstrip_blocks and "-" remove. The last
// lexeme is kEnd. `line` follows the lexer, so that the caller can say where an error arose.
std::vector<Lexeme> lex(std::string_view source, int& line);

}  // namespace lockstep::jinja
