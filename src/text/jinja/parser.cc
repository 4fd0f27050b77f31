#include "text/jinja/parser.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/cursor.h"
#include "text/jinja/expression_parser.h"

namespace lockstep::jinja {
namespace {

class Parser {
 public:
  Parser(std::string_view source, int& line)
      : line_(line), cursor_(lex(source, line), line), expressions_(cursor_) {}

  std::vector<Statement> run() {
    std::vector<Statement> body = parse_body({});
    if (!cursor_.at(Lexeme::Kind::kEnd)) fail_input("'{}' closes nothing", cursor_.take().text);
    for (const Lexeme& name : expressions_.called_names()) {
      line_ = name.line;
      if (std::find(macros_.begin(), macros_.end(), name.text) != macros_.end()) continue;
      find_builtin(Builtin::Kind::kFunction, name.text);
    }
    return body;
  }

 private:
  // What encloses a statement.
  struct Enclosure {
    bool in_scope = false;  // Anything but `if`.
    bool in_loop = false;
  };

  // Stops at the end, or at the name of a tag that ends or divides a block.
  std::vector<Statement> parse_body(Enclosure context) {
    const DepthGuard level = cursor_.descend();
    std::vector<Statement> body;
    while (!cursor_.at(Lexeme::Kind::kEnd)) {
      const Lexeme& lexeme = cursor_.take();
      Statement statement = {.line = lexeme.line};
      if (lexeme.kind == Lexeme::Kind::kText) {
        statement.value = {.kind = Expression::Kind::kString, .text = lexeme.text};
      } else if (lexeme.kind == Lexeme::Kind::kPrintBegin) {
        statement.value = expressions_.parse_tuple();
        cursor_.expect_tag_end();
      } else if (cursor_.peek().text.starts_with("end") || cursor_.at("else") ||
                 cursor_.at("elif")) {
        break;
      } else {
        parse_tag(statement, context);
        cursor_.expect_tag_end();
      }
      body.push_back(std::move(statement));
    }
    return body;
  }

  // The rest of an opening tag, and the block after it.
  std::vector<Statement> parse_block(Enclosure context) {
    cursor_.accept(":");
    cursor_.expect_tag_end();
    return parse_body(context);
  }

  void parse_tag(Statement& statement, Enclosure context) {
    const std::string name = cursor_.expect_name();
    if (name == "if") {
      parse_if(statement, context);
    } else if (name == "for") {
      parse_for(statement, context);
    } else if (name == "set") {
      parse_set(statement);
    } else if (name == "macro") {
      // So a macro can close over nothing but the template's own scope.
      if (context.in_scope) fail_input("a macro inside a loop or block is not supported");
      parse_macro(statement);
    } else if (name == "generation") {
      statement.kind = Statement::Kind::kScope;
      statement.body = parse_block({.in_scope = true});
      cursor_.expect("endgeneration");
    } else if (name == "break" || name == "continue") {
      if (!context.in_loop) fail_input("'{}' is outside a loop", name);
      statement.kind = name == "break" ? Statement::Kind::kBreak : Statement::Kind::kContinue;
    } else {
      fail_input("the tag '{}' is not supported", name);
    }
  }

  void parse_if(Statement& statement, Enclosure context) {
    statement.kind = Statement::Kind::kIf;
    do {
      Statement branch = {.kind = Statement::Kind::kBranch, .line = line_};
      branch.condition = expressions_.parse_tuple();
      branch.body = parse_block(context);
      statement.body.push_back(std::move(branch));
    } while (cursor_.accept("elif"));
    if (cursor_.accept("else")) {
      statement.body.push_back(
          {.kind = Statement::Kind::kBranch, .line = line_, .body = parse_block(context)});
    }
    cursor_.expect("endif");
  }

  void parse_for(Statement& statement, Enclosure context) {
    statement.kind = Statement::Kind::kFor;
    statement.target = parse_targets();
    cursor_.expect("in");
    statement.value = expressions_.parse_tuple(false);
    if (cursor_.accept("if")) statement.condition = expressions_.parse();
    if (cursor_.accept("recursive")) fail_input("a recursive loop is not supported");
    statement.body = parse_block({.in_scope = true, .in_loop = true});
    if (cursor_.accept("else")) {
      statement.otherwise = parse_block({.in_scope = true, .in_loop = context.in_loop});
    }
    cursor_.expect("endfor");
  }

  void parse_set(Statement& statement) {
    statement.target = parse_targets();
    if (cursor_.accept("=")) {
      statement.kind = Statement::Kind::kSet;
      statement.value = expressions_.parse_tuple();
      return;
    }
    if (cursor_.at("|")) fail_input("a filter on a set block is not supported");
    statement.kind = Statement::Kind::kSetBlock;
    statement.body = parse_block({.in_scope = true});
    cursor_.expect("endset");
  }

  void parse_macro(Statement& statement) {
    statement.kind = Statement::Kind::kMacro;
    statement.target = {.kind = Expression::Kind::kVariable, .text = cursor_.expect_name()};
    macros_.push_back(statement.target.text);
    cursor_.expect("(");
    while (!cursor_.at(")")) {
      statement.parameters.push_back({.name = cursor_.expect_name()});
      if (cursor_.accept("=")) statement.parameters.back().fallback = expressions_.parse();
      if (!cursor_.accept(",")) break;
    }
    cursor_.expect(")");
    statement.body = parse_block({.in_scope = true});
    cursor_.expect("endmacro");
  }

  Expression parse_targets() {
    Expression first = parse_target();
    if (!cursor_.at(",")) return first;
    Expression tuple = {.kind = Expression::Kind::kTuple};
    tuple.operands.push_back(std::move(first));
    while (cursor_.accept(",")) tuple.operands.push_back(parse_target());
    return tuple;
  }

  Expression parse_target() {
    const DepthGuard level = cursor_.descend();
    if (cursor_.accept("(")) {
      Expression inner = parse_targets();
      cursor_.expect(")");
      return inner;
    }
    Expression variable = {.kind = Expression::Kind::kVariable, .text = cursor_.expect_name()};
    if (!cursor_.accept(".")) return variable;
    Expression attribute = {.kind = Expression::Kind::kAttribute, .text = cursor_.expect_name()};
    attribute.operands.push_back(std::move(variable));
    return attribute;
  }

  int& line_;
  Cursor cursor_;
  ExpressionParser expressions_;
  std::vector<std::string> macros_;
};

}  // namespace

std::vector<Statement> parse_template(std::string_view source, int& line) {
  return Parser(source, line).run();
}

}  // namespace lockstep::jinja
