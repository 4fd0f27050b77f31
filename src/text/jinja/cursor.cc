#include "text/jinja/cursor.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lockstep::jinja {

Cursor::Cursor(std::vector<Lexeme> lexemes, int& line)
    : lexemes_(std::move(lexemes)), line_(line) {}

const Lexeme& Cursor::peek(size_t ahead) const {
  return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
}

bool Cursor::at(std::string_view word, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::kName || lexeme.kind == Lexeme::Kind::kSymbol) &&
         lexeme.text == word;
}

const Lexeme& Cursor::take() {
  const Lexeme& lexeme = peek();
  ++next_;
  line_ = lexeme.line;
  return lexeme;
}

bool Cursor::accept(std::string_view word) {
  if (!at(word)) return false;
  take();
  return true;
}

void Cursor::expect(std::string_view word) {
  if (!accept(word)) fail_expected(fmt::format("'{}'", word));
}

std::string Cursor::expect_name() {
  if (!at(Lexeme::Kind::kName)) fail_expected("a name");
  return take().text;
}

void Cursor::expect_tag_end() {
  if (!at(Lexeme::Kind::kTagEnd)) fail_expected("the end of the tag");
  take();
}

void Cursor::fail_expected(std::string_view expected) {
  const Lexeme& found = take();
  if (found.kind == Lexeme::Kind::kEnd) fail_input("expected {} before the end", expected);
  fail_input("expected {}, found '{}'", expected, found.text);
}

}  // namespace lockstep::jinja
