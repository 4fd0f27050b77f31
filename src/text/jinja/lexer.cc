#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_digit(char32_t c) {
  return c >= '0' && c <= '9';
}

bool is_name_character(char32_t c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

std::string_view after_spaces(std::string_view text) {
  return trim_start_if(text, is_python_space);
}

// Jinja turns every line ending into a line feed, and drops the last one.
std::string normalize_lines(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

// If `text` starts with "{% name", apart from signs and spaces, what follows the name's spaces.
std::optional<std::string_view> after_block_name(std::string_view text, std::string_view name) {
  if (!text.starts_with("{%")) return std::nullopt;
  text.remove_prefix(text.starts_with("{%-") || text.starts_with("{%+") ? 3 : 2);
  text = after_spaces(text);
  if (!text.starts_with(name)) return std::nullopt;
  text = after_spaces(text.substr(name.size()));
  const bool ends = text.starts_with("%}") || text.starts_with("-%}") || text.starts_with("+%}");
  return ends ? std::optional(text) : std::nullopt;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Lexeme> run() {
    while (true) {
      read_text(find_tag());
      if (rest_.empty()) break;
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (const auto tail = after_block_name(rest_, "raw")) {
        read_raw(*tail);
      } else {
        read_tag();
      }
    }
    add(Lexeme::Kind::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  void add(Lexeme::Kind kind, std::string_view text) {
    lexemes_.push_back({kind, std::string(text), line_});
  }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view take_until(std::string_view tail) { return take(rest_.size() - tail.size()); }

  size_t find_tag() const {
    for (size_t i = rest_.find('{'); i < rest_.size() - 1; i = rest_.find('{', i + 1)) {
      if (contains("{%#", rest_.substr(i + 1, 1))) return i;
    }
    return rest_.size();
  }

  // Reads the text before a tag, or before the end.
  void read_text(size_t size) {
    std::string_view text = take(size);
    const std::string_view sign = rest_.substr(std::min<size_t>(2, rest_.size()), 1);
    if (sign == "-") {
      text = trim_end_if(text, is_python_space);
    } else if (!rest_.empty() && sign != "+" && !rest_.starts_with("{{")) {
      const size_t line_start = text.rfind('\n') + 1;
      const size_t offset = text.data() - source_.data();
      const bool starts_line = line_start > 0 || offset == 0 || source_[offset - 1] == '\n';
      if (starts_line && after_spaces(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) add(Lexeme::Kind::kText, text);
  }

  // Takes `closer` with its sign, and the white space that goes with it, if it comes next.
  bool take_closer(std::string_view closer, bool trim_line_feed) {
    const bool has_sign = rest_.starts_with('-') || (rest_.starts_with('+') && closer != "}}");
    if (!rest_.substr(has_sign ? 1 : 0).starts_with(closer)) return false;
    const char sign = take(closer.size() + (has_sign ? 1 : 0))[0];
    if (sign == '-') take_until(after_spaces(rest_));
    if (!has_sign && trim_line_feed && rest_.starts_with('\n')) take(1);
    return true;
  }

  void skip_comment() {
    take(rest_.starts_with("{#-") || rest_.starts_with("{#+") ? 3 : 2);
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail_input("a comment is never closed");
    take(end > 0 && contains("-+", rest_.substr(end - 1, 1)) ? end - 1 : end);
    take_closer("#}", true);
  }

  void read_raw(std::string_view opening_tail) {
    take_until(opening_tail);
    take_closer("%}", false);
    for (size_t i = rest_.find("{%"); i != kNowhere; i = rest_.find("{%", i + 1)) {
      if (const auto tail = after_block_name(rest_.substr(i), "endraw")) {
        read_text(i);
        take_until(*tail);
        take_closer("%}", true);
        return;
      }
    }
    fail_input("a raw block is never closed");
  }

  void read_tag() {
    const bool prints = rest_.starts_with("{{");
    add(prints ? Lexeme::Kind::kPrintBegin : Lexeme::Kind::kBlockBegin, take(2));
    if (rest_.starts_with('-') || rest_.starts_with('+')) take(1);
    const std::string_view closer = prints ? "}}" : "%}";
    for (int braces = 0;;) {
      take_until(after_spaces(rest_));
      if (rest_.empty()) fail_input("a tag lacks its '{}'", closer);
      if (braces <= 0 && take_closer(closer, !prints)) break;
      braces += rest_[0] == '{' ? 1 : rest_[0] == '}' ? -1 : 0;
      read_lexeme();
    }
    add(Lexeme::Kind::kTagEnd, closer);
  }

  void read_lexeme() {
    if (rest_[0] == '"' || rest_[0] == '\'') {
      read_string();
    } else if (is_digit(rest_[0])) {
      read_number();
    } else if (is_name_character(rest_[0])) {
      add(Lexeme::Kind::kName, take_until(trim_start_if(rest_, is_name_character)));
    } else {
      size_t size = 0;
      next_character(rest_, size);
      for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
        if (rest_.starts_with(pair)) size = 2;
      }
      add(Lexeme::Kind::kSymbol, take(size));
    }
  }

  void read_number() {
    std::string_view tail = trim_start_if(rest_, is_digit);
    const auto extend_after = [&](std::string_view prefix) {
      if (tail.starts_with(prefix) && tail.size() > prefix.size() &&
          is_digit(tail[prefix.size()])) {
        tail = trim_start_if(tail.substr(prefix.size()), is_digit);
      }
    };
    // In `rows.0.1` the numbers are indices.
    if (lexemes_.back().kind != Lexeme::Kind::kSymbol || lexemes_.back().text != ".") {
      for (const std::string_view prefix : {".", "e", "e-", "e+", "E", "E-", "E+"}) {
        extend_after(prefix);
      }
    }
    add(Lexeme::Kind::kNumber, take_until(tail));
  }

  void read_string() {
    const char quote = take(1)[0];
    std::string text;
    while (!rest_.starts_with(quote)) {
      if (rest_.size() < 2) fail_input("a string is never closed");
      const char c = take(1)[0];
      if (c == '\\') {
        read_escape(text);
      } else {
        text += c;
      }
    }
    take(1);
    add(Lexeme::Kind::kString, text);
  }

  void read_escape(std::string& text) {
    const char letter = rest_[0];
    if (const size_t i = std::string_view("\\'\"abfnrtv").find(letter); i != kNowhere) {
      take(1);
      text += "\\'\"\a\b\f\n\r\t\v"[i];
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      take(1);
      read_code_point(letter == 'x' ? 2 : letter == 'u' ? 4 : 8, text);
    } else if (letter == '\n') {
      take(1);
    } else if (letter == 'N' || is_digit(letter)) {
      fail_input("the escape '\\{}' is not supported", letter);
    } else {
      text += '\\';
    }
  }

  void read_code_point(size_t size, std::string& text) {
    const std::string_view digits = take(size);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr;
    const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
    if (static_cast<size_t>(end - digits.data()) != size || code > 0x10FFFF || is_surrogate) {
      fail_input("the escape with the digits '{}' is not a character", repair_utf8(digits));
    }
    append_character(text, code);
  }

  std::string_view source_;
  std::string_view rest_;
  int& line_;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source, int& line) {
  line = 1;
  if (!is_utf8(source)) fail_input("it is not valid UTF-8");
  return Lexer(normalize_lines(source), line).run();
}

}  // namespace lockstep::jinja
