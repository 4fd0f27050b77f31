#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.h"

namespace lockstep::jinja {
namespace {

// The height bounds the recursion of everything that walks the tree, its destructor included.
void add_operand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  check_depth(parent.height, kMaxSyntaxDepth);
  parent.operands.push_back(std::move(operand));
}

Expression wrap(Expression::Kind kind, Expression operand) {
  Expression parent = {.kind = kind};
  add_operand(parent, std::move(operand));
  return parent;
}

Expression wrap(Expression::Kind kind, Expression first, Expression second) {
  Expression parent = wrap(kind, std::move(first));
  add_operand(parent, std::move(second));
  return parent;
}

template <class Number>
Expression number_constant(const std::string& text) {
  Number number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
    fail_input("the number {} is out of range", text);
  }
  return {.constant = number};
}

// `map` and the `select` family name another built-in in a string.
void check_named_builtin(const Expression& call) {
  const std::string_view name = call.builtin->name;
  if (name != "map" && !name.starts_with("select") && !name.starts_with("reject")) return;
  const size_t index = name.ends_with("attr") ? 2 : 1;
  if (index + call.keywords.size() >= call.operands.size()) return;
  if (call.operands[index].kind != Expression::Kind::kString) return;
  find_builtin(name == "map" ? Builtin::Kind::kFilter : Builtin::Kind::kTest,
               call.operands[index].text);
}

bool is_safe_filter(const Expression& expression) {
  return expression.builtin != nullptr && expression.builtin->name == "safe";
}

void check_operands(Operator op, const Expression& left, const Expression& right) {
  if (op == Operator::kModulo && left.kind == Expression::Kind::kString) {
    fail_input("formatting a string with '%' is not supported");
  }
  // Jinja would escape the other operand as HTML.
  if (op == Operator::kAdd && (is_safe_filter(left) || is_safe_filter(right))) {
    fail_input("'+' beside the filter 'safe' is not supported; use '~'");
  }
}

}  // namespace

Expression ExpressionParser::parse() {
  const DepthGuard level = cursor_.descend();
  Expression value = parse_or();
  while (cursor_.accept("if")) {
    value = wrap(Expression::Kind::kConditional, std::move(value), parse_or());
    if (cursor_.accept("else")) add_operand(value, parse());
  }
  return value;
}

Expression ExpressionParser::parse_tuple(bool with_conditional) {
  const auto parse_item = [&] { return with_conditional ? parse() : parse_or(); };
  Expression first = parse_item();
  if (!cursor_.at(",")) return first;
  Expression tuple = wrap(Expression::Kind::kTuple, std::move(first));
  while (cursor_.accept(",") && !cursor_.at(")") && !cursor_.at(Lexeme::Kind::kTagEnd)) {
    add_operand(tuple, parse_item());
  }
  return tuple;
}

Expression ExpressionParser::parse_or() {
  Expression left = parse_and();
  while (cursor_.accept("or")) left = wrap(Expression::Kind::kOr, std::move(left), parse_and());
  return left;
}

Expression ExpressionParser::parse_and() {
  Expression left = parse_not();
  while (cursor_.accept("and")) left = wrap(Expression::Kind::kAnd, std::move(left), parse_not());
  return left;
}

Expression ExpressionParser::parse_not() {
  if (!cursor_.accept("not")) return parse_chain(0);
  const DepthGuard level = cursor_.descend();
  return wrap(Expression::Kind::kNot, parse_not());
}

Expression ExpressionParser::parse_chain(size_t precedence) {
  using enum Operator;
  // From the operators that bind least to the one that binds most.
  static const std::vector<Operator> kByPrecedence[] = {
      {kEqual, kNotEqual, kLess, kLessOrEqual, kGreater, kGreaterOrEqual, kIn, kNotIn},
      {kAdd, kSubtract},
      {kConcatenate},
      {kMultiply, kDivide, kFloorDivide, kModulo},
      {kPower}};
  if (precedence == std::size(kByPrecedence)) return parse_filtered();
  const std::vector<Operator>& operators = kByPrecedence[precedence];
  const auto next_operator = [&] {
    return std::find_if(operators.begin(), operators.end(), [&](Operator op) {
      return op == kNotIn ? cursor_.at("not") && cursor_.at("in", 1)
                          : cursor_.at(kOperatorSpellings[static_cast<int>(op)]);
    });
  };
  Expression first = parse_chain(precedence + 1);
  if (next_operator() == operators.end()) return first;
  const auto kind = precedence == 0 ? Expression::Kind::kComparison : Expression::Kind::kChain;
  Expression chain = wrap(kind, std::move(first));
  for (auto op = next_operator(); op != operators.end(); op = next_operator()) {
    if (*op == kNotIn) cursor_.take();
    cursor_.take();
    Expression right = parse_chain(precedence + 1);
    check_operands(*op, chain.operands.back(), right);
    chain.operators.push_back(*op);
    add_operand(chain, std::move(right));
  }
  return chain;
}

Expression ExpressionParser::parse_filtered() {
  Expression value = parse_signed();
  while (true) {
    if (cursor_.accept("|")) {
      value = parse_builtin_call(Builtin::Kind::kFilter, cursor_.expect_name(), std::move(value));
      check_named_builtin(value);
    } else if (cursor_.accept("is")) {
      value = parse_test(std::move(value));
    } else {
      return value;
    }
  }
}

Expression ExpressionParser::parse_signed() {
  if (!cursor_.at("-") && !cursor_.at("+")) return parse_postfix(parse_primary());
  const DepthGuard level = cursor_.descend();
  const Operator op = cursor_.take().text == "-" ? Operator::kSubtract : Operator::kAdd;
  Expression chain = wrap(Expression::Kind::kChain, {.constant = int64_t{0}}, parse_signed());
  chain.operators.push_back(op);
  return chain;
}

Expression ExpressionParser::parse_primary() {
  if (cursor_.at(Lexeme::Kind::kName)) return parse_name();
  if (cursor_.at(Lexeme::Kind::kNumber)) {
    const std::string& text = cursor_.take().text;
    const bool is_integer = text.find_first_of(".eE") == std::string::npos;
    return is_integer ? number_constant<int64_t>(text) : number_constant<double>(text);
  }
  if (cursor_.at(Lexeme::Kind::kString)) {
    Expression string = {.kind = Expression::Kind::kString};
    while (cursor_.at(Lexeme::Kind::kString)) string.text += cursor_.take().text;
    return string;
  }
  if (cursor_.accept("[")) return parse_collection(Expression::Kind::kList, "]");
  if (cursor_.accept("{")) return parse_collection(Expression::Kind::kDict, "}");
  if (!cursor_.accept("(")) cursor_.fail_expected("an expression");
  Expression inner = cursor_.at(")") ? Expression{.kind = Expression::Kind::kTuple} : parse_tuple();
  cursor_.expect(")");
  return inner;
}

Expression ExpressionParser::parse_name() {
  const Lexeme& name = cursor_.take();
  if (name.text == "true" || name.text == "True") return {.constant = true};
  if (name.text == "false" || name.text == "False") return {.constant = false};
  if (name.text == "none" || name.text == "None") return {.constant = None{}};
  if (name.text == "varargs" || name.text == "kwargs") {
    fail_input("the variable '{}' is not supported", name.text);
  }
  if (!cursor_.at("(")) return {.kind = Expression::Kind::kVariable, .text = name.text};
  called_names_.push_back(name);
  Expression call = {.kind = Expression::Kind::kNamedCall, .text = name.text};
  parse_arguments(call);
  return call;
}

Expression ExpressionParser::parse_collection(Expression::Kind kind, std::string_view closer) {
  Expression collection = {.kind = kind};
  while (!cursor_.at(closer)) {
    add_operand(collection, parse());
    if (kind == Expression::Kind::kDict) {
      cursor_.expect(":");
      add_operand(collection, parse());
    }
    if (!cursor_.accept(",")) break;
  }
  cursor_.expect(closer);
  return collection;
}

Expression ExpressionParser::parse_postfix(Expression object) {
  while (true) {
    if (cursor_.accept("[")) {
      object = parse_subscript(std::move(object));
    } else if (!cursor_.accept(".")) {
      return object;
    } else if (cursor_.at(Lexeme::Kind::kNumber)) {
      object = wrap(Expression::Kind::kItem, std::move(object), parse_primary());
    } else if (cursor_.at("(", 1)) {
      object = parse_builtin_call(Builtin::Kind::kMethod, cursor_.expect_name(), std::move(object));
    } else {
      object = wrap(Expression::Kind::kAttribute, std::move(object));
      object.text = cursor_.expect_name();
    }
  }
}

Expression ExpressionParser::parse_subscript(Expression object) {
  Expression subscript =
      wrap(Expression::Kind::kItem, std::move(object), cursor_.at(":") ? Expression() : parse());
  if (cursor_.at(":")) {
    subscript.kind = Expression::Kind::kSlice;
    for (int part = 0; part < 2; ++part) {
      const bool given = cursor_.accept(":") && !cursor_.at(":") && !cursor_.at("]");
      add_operand(subscript, given ? parse() : Expression());
    }
  }
  cursor_.expect("]");
  return subscript;
}

Expression ExpressionParser::parse_test(Expression subject) {
  const bool negated = cursor_.accept("not");
  const std::string name = cursor_.expect_name();
  Expression test = parse_builtin_call(Builtin::Kind::kTest, name, std::move(subject));
  // One argument may follow without parentheses, as in `x is divisibleby 3`.
  if (test.operands.size() == 1 && !test.builtin->parameters.empty()) {
    add_operand(test, parse_postfix(parse_primary()));
  }
  if (negated) return wrap(Expression::Kind::kNot, std::move(test));
  return test;
}

Expression ExpressionParser::parse_builtin_call(Builtin::Kind kind, const std::string& name,
                                                Expression subject) {
  Expression call = wrap(Expression::Kind::kBuiltinCall, std::move(subject));
  call.builtin = &find_builtin(kind, name);
  if (cursor_.at("(")) parse_arguments(call);
  call.builtin->check_positional(call.operands.size() - 1 - call.keywords.size());
  for (const std::string& keyword : call.keywords) call.builtin->check_keyword(keyword);
  return call;
}

void ExpressionParser::parse_arguments(Expression& call) {
  cursor_.expect("(");
  while (!cursor_.at(")")) {
    if (cursor_.at("*") || cursor_.at("**")) {
      fail_input("unpacking arguments with '{}' is not supported", cursor_.take().text);
    }
    if (cursor_.at("=", 1) || !call.keywords.empty()) {
      call.keywords.push_back(cursor_.expect_name());
      cursor_.expect("=");
    }
    add_operand(call, parse());
    if (!cursor_.accept(",")) break;
  }
  cursor_.expect(")");
}

}  // namespace lockstep::jinja
