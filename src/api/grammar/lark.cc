#include "api/grammar/lark.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>
#include <vector>

#include "api/grammar/regex/cursor.h"
#include "base/error.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMaxLarkBytes = size_t{64} << 10;  // Of a grammar, and of its pattern.
constexpr size_t kMaxLarkDepth = 64;                // Of rules within rules.

// Lark's module `common`.
constexpr std::pair<std::string_view, std::string_view> kCommonTerminals[] = {
    {"CR", R"(\r)"},
    {"LF", R"(\n)"},
    {"NEWLINE", R"((?:\r?\n)+)"},
    {"WS", R"([ \t\f\r\n]+)"},
    {"WS_INLINE", R"([ \t]+)"},
    {"DIGIT", "[0-9]"},
    {"HEXDIGIT", "[0-9a-fA-F]"},
    {"INT", "[0-9]+"},
    {"SIGNED_INT", "[+-]?[0-9]+"},
    {"NUMBER", R"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"},
    {"SIGNED_NUMBER", R"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"},
    {"LCASE_LETTER", "[a-z]"},
    {"UCASE_LETTER", "[A-Z]"},
    {"LETTER", "[a-zA-Z]"},
    {"WORD", "[a-zA-Z]+"},
    {"CNAME", "[_a-zA-Z][_a-zA-Z0-9]*"},
    {"ESCAPED_STRING", R"("(?:[^"\\\n]|\\[^\n])*")"}};

class LarkReader {
 public:
  explicit LarkReader(std::string_view grammar) : in_(grammar) {
    for (skip_blank_lines(); !in_.at_end(); skip_blank_lines()) {
      in_.sees("%") ? read_import() : read_rule();
    }
  }

  std::string pattern() const {
    std::string pattern;
    std::vector<std::string_view> open_rules;
    expand("start", open_rules, pattern);
    return pattern;
  }

 private:
  // A rule's name, or else some of the pattern.
  struct Piece {
    std::string text;
    bool is_name = false;
  };

  void skip_blanks() {
    in_.take_while([](char byte) { return byte == ' ' || byte == '\t' || byte == '\r'; });
    if (in_.sees("//") || in_.sees("#")) in_.take_while([](char byte) { return byte != '\n'; });
  }

  void skip_blank_lines() {
    for (skip_blanks(); in_.skip("\n");) skip_blanks();
  }

  bool skip_word(std::string_view word) {
    skip_blanks();
    return in_.skip(word);
  }

  std::string_view take_name() {
    skip_blanks();
    const std::string_view name = in_.take_while(
        [](char byte) { return byte == '_' || std::isalnum(static_cast<uint8_t>(byte)) != 0; });
    if (name.empty()) in_.reject("that is malformed, or a part of Lark that is not supported");
    return name;
  }

  std::string_view take_number() {
    skip_blanks();
    const std::string_view digits =
        in_.take_while([](char byte) { return byte >= '0' && byte <= '9'; });
    if (digits.empty()) in_.reject("a number must follow");
    return digits;
  }

  std::string take_character() {
    const std::string_view rest = in_.rest();
    if (in_.take() == '\n') in_.reject("a string or a regular expression is not closed");
    return std::string(rest.substr(0, rest.size() - in_.rest().size()));
  }

  void define(std::string_view name, std::vector<Piece> pieces) {
    if (!rules_.emplace(name, std::move(pieces)).second) {
      in_.reject(fmt::format("{:.60} is defined twice", name));
    }
  }

  void read_import() {
    if (!in_.skip("%import") || take_name() != "common") {
      in_.reject("the only directive that is supported is %import common");
    }
    const bool is_list = skip_word("(");
    if (!is_list && !in_.skip(".")) in_.reject("write %import common.NAME");
    do {
      const std::string_view name = take_name();
      const auto* known = std::ranges::find_if(
          kCommonTerminals, [&](const auto& terminal) { return terminal.first == name; });
      if (known == std::end(kCommonTerminals)) in_.reject("that terminal is unknown; define it");
      define(skip_word("->") ? take_name() : name, {{std::string(known->second)}});
    } while (is_list && skip_word(","));
    if (is_list && !skip_word(")")) in_.reject("a parenthesis is not closed");
  }

  // The marks before a name, its priority and aliases shape only the tree that Lark would build.
  void read_rule() {
    in_.take_while([](char byte) { return byte == '?' || byte == '!'; });
    const std::string_view name = take_name();
    if (in_.skip(".-") || in_.skip(".")) take_number();
    if (!skip_word(":")) in_.reject("a colon must follow the name of a rule");
    std::vector<Piece> pieces;
    std::string closers;
    while (continues_rule()) {
      if (in_.skip("->")) {
        take_name();
      } else if (in_.skip("|")) {
        pieces.push_back({"|"});
      } else if (in_.sees("(") || in_.sees("[")) {
        closers += in_.take() == '(' ? ')' : ']';
        pieces.push_back({closers.back() == ')' ? "(?:" : "(?:(?:"});
      } else {
        pieces.push_back(take_atom(closers));
        pieces.push_back({take_repetition()});
      }
    }
    if (!closers.empty()) in_.reject("a parenthesis or a bracket is not closed");
    define(name, std::move(pieces));
  }

  bool continues_rule() {
    skip_blanks();
    if (!in_.sees("\n")) return !in_.at_end();
    skip_blank_lines();
    return in_.sees("|");
  }

  // Whatever may be repeated, which includes the end of the innermost group.
  Piece take_atom(std::string& closers) {
    if (!closers.empty() && in_.skip(closers.substr(closers.size() - 1))) {
      const bool is_optional = closers.back() == ']';
      closers.pop_back();
      return {is_optional ? ")?)" : ")"};
    }
    if (!in_.sees("\"") && !in_.sees("/")) return {std::string(take_name()), true};
    const std::string pattern = in_.skip("/") ? take_regex() : take_string_or_range();
    const std::string_view next = in_.rest().substr(0, 1);
    if (next.find_first_of("imslux") == 0) in_.reject("flags are not supported");
    return {fmt::format("(?:{})", pattern)};
  }

  std::string take_repetition() {
    if (skip_word("~")) {
      const std::string_view least = take_number();
      return fmt::format("{{{},{}}}", least, skip_word("..") ? take_number() : least);
    }
    const std::string_view rest = in_.rest();
    in_.take_repetition();
    return std::string(rest.substr(0, rest.size() - in_.rest().size()));
  }

  std::string take_regex() {
    std::string regex;
    while (!in_.skip("/")) {
      if (in_.skip("\\")) regex += '\\';
      regex += take_character();
    }
    return pattern_of_lark_regex(regex);
  }

  std::string take_string_or_range() {
    const auto [first, length] = take_string();
    SourceCursor ahead = in_;
    ahead.take_while([](char byte) { return byte == ' '; });
    if (!ahead.skip("..")) return first;
    in_ = ahead;
    const auto [last, last_length] = take_string();
    if (length != 1 || last_length != 1) in_.reject("each end of a range is one character");
    return fmt::format("[{}-{}]", first, last);
  }

  // As a pattern, with the number of its characters.
  std::pair<std::string, int> take_string() {
    constexpr std::string_view kSpecial = "^$.|?*+()[]{}-";
    if (!skip_word("\"")) in_.reject("a string must follow");
    std::string pattern;
    int length = 0;
    for (; !in_.skip("\""); ++length) {
      const std::string next = take_character();
      if (next == "\\") {
        pattern += take_escape();
      } else {
        pattern += next.find_first_of(kSpecial) == 0 ? "\\" + next : next;
      }
    }
    return {pattern, length};
  }

  std::string take_escape() {
    const std::string letter = take_character();
    if (letter.find_first_of("\\\"nrtf") == 0) return "\\" + letter;
    if (letter.find_first_of("xuU") != 0) in_.reject("that escape is not supported");
    const size_t digits = letter == "x" ? 2 : letter == "u" ? 4 : 8;
    return fmt::format("\\U{:08x}", static_cast<uint32_t>(in_.take_hexadecimal(digits, digits)));
  }

  // Each call lengthens the pattern, so its limit bounds the time too.
  void expand(std::string_view name, std::vector<std::string_view>& open_rules,
              std::string& pattern) const {
    const auto rule = rules_.find(name);
    if (rule == rules_.end()) fail_input("{:.60} is not defined", name);
    if (std::ranges::count(open_rules, name) > 0) {
      fail_input("{:.60} is recursive, which is not supported; use * or + instead", name);
    }
    if (open_rules.size() == kMaxLarkDepth) fail_input("its rules nest too deeply");
    open_rules.push_back(name);
    pattern += "(?:";
    for (const Piece& piece : rule->second) {
      if (piece.is_name) {
        expand(piece.text, open_rules, pattern);
      } else {
        pattern += piece.text;
      }
      if (pattern.size() > kMaxLarkBytes) {
        fail_input("with its rules written out, it has over {} bytes", kMaxLarkBytes);
      }
    }
    pattern += ')';
    open_rules.pop_back();
  }

  SourceCursor in_;
  std::map<std::string_view, std::vector<Piece>> rules_;
};

}  // namespace

std::string pattern_of_lark_regex(std::string_view regex) {
  std::string pattern;
  bool in_class = false;
  bool is_escaped = false;
  int depth = 0;
  for (const char byte : regex) {
    const char mark = is_escaped ? '\0' : byte;
    is_escaped = mark == '\\';
    in_class = mark == '[' || (in_class && mark != ']');
    if (!in_class && mark == '(') ++depth;
    if (!in_class && mark == ')' && --depth < 0) break;
    pattern += !in_class && mark == '.' ? R"([^\n])" : std::string_view(&byte, 1);
  }
  if (in_class || is_escaped || depth != 0) {
    fail_input("a parenthesis, a bracket or an escape is incomplete in /{:.60}/", regex);
  }
  return pattern;
}

std::string pattern_of_lark(std::string_view grammar) {
  if (grammar.size() > kMaxLarkBytes) fail_input("it has over {} bytes", kMaxLarkBytes);
  return LarkReader(grammar).pattern();
}

}  // namespace lockstep::grammar
