#pragma once

#include <string>
#include <vector>

#include "text/jinja/builtins.h"
#include "text/jinja/cursor.h"
#include "text/jinja/syntax.h"

namespace lockstep::jinja {

// Recursive descent with Jinja's precedence. Filters, tests and methods are looked up here, so
// that one we lack is refused even in a branch that rarely runs.
class ExpressionParser {
 public:
  explicit ExpressionParser(Cursor& cursor) : cursor_(cursor) {}

  Expression parse();

  // Also `a, b` without parentheses. A for loop leaves `if` for its own condition.
  Expression parse_tuple(bool with_conditional = true);

  // The macros and functions that the expressions so far call, by lexeme.
  const std::vector<Lexeme>& called_names() const { return called_names_; }

 private:
  Expression parse_or();
  Expression parse_and();
  Expression parse_not();
  Expression parse_chain(size_t precedence);
  Expression parse_filtered();
  Expression parse_signed();

  Expression parse_primary();
  Expression parse_name();
  Expression parse_collection(Expression::Kind kind, std::string_view closer);
  Expression parse_postfix(Expression object);
  Expression parse_subscript(Expression object);
  Expression parse_test(Expression subject);
  Expression parse_builtin_call(Builtin::Kind kind, const std::string& name, Expression subject);
  void parse_arguments(Expression& call);

  Cursor& cursor_;
  std::vector<Lexeme> called_names_;
};

}  // namespace lockstep::jinja
