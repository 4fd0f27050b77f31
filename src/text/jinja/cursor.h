#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/heap.h"
#include "text/jinja/lexer.h"

namespace lockstep::jinja {

inline constexpr int kMaxSyntaxDepth = 100;

// The parsers' place in the lexemes. A "word" is a name or a symbol.
class Cursor {
 public:
  // Keeps `line` at the last lexeme taken.
  Cursor(std::vector<Lexeme> lexemes, int& line);

  const Lexeme& peek(size_t ahead = 0) const;
  bool at(Lexeme::Kind kind) const { return peek().kind == kind; }
  bool at(std::string_view word, size_t ahead = 0) const;

  const Lexeme& take();
  bool accept(std::string_view word);
  DepthGuard descend() { return {depth_, kMaxSyntaxDepth}; }

  // These throw an input error if something else comes next.
  void expect(std::string_view word);
  std::string expect_name();
  void expect_tag_end();
  [[noreturn]] void fail_expected(std::string_view expected);

 private:
  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int& line_;
  int depth_ = 0;
};

}  // namespace lockstep::jinja
