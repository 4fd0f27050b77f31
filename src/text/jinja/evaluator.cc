#include "text/jinja/evaluator.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/containers.h"
#include "text/jinja/printing.h"

namespace lockstep::jinja {
namespace {

// The template, each pass of a loop and each call has its own. `set` never reaches the parent.
struct Scope {
  Scope* parent = nullptr;
  Dict variables;
};

enum class Flow : uint8_t { kNext, kBreak, kContinue };

class Evaluator {
 public:
  Evaluator(Heap& heap, const Dict& variables, int& line)
      : heap_(heap), line_(line), top_{.variables = variables} {
    for (const Builtin& function : functions()) {
      top_.variables.entries.emplace_back(function.name, Callable{});
    }
  }

  std::string render(const std::vector<Statement>& body) {
    std::string output;
    run(body, top_, output);
    return output;
  }

 private:
  Flow run(const std::vector<Statement>& body, Scope& scope, std::string& output) {
    for (const Statement& statement : body) {
      if (const Flow flow = run(statement, scope, output); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow run(const Statement& statement, Scope& scope, std::string& output) {
    using enum Statement::Kind;
    const DepthGuard level = heap_.descend();
    line_ = statement.line;
    switch (statement.kind) {
      case kPrint:
        print(heap_, evaluate(statement.value, scope), output);
        break;
      case kIf:
        for (const Statement& branch : statement.body) {
          if (holds(branch, scope)) return run(branch, scope, output);
        }
        break;
      case kBranch:
        return run(statement.body, scope, output);
      case kFor:
        return run_loop(statement, scope, output);
      case kSet:
        assign(statement.target, evaluate(statement.value, scope), scope);
        break;
      case kSetBlock:
        assign(statement.target, capture(statement.body, {.parent = &scope}), scope);
        break;
      case kMacro:
        assign(statement.target, Callable{&statement}, scope);
        break;
      case kScope:
        print(heap_, capture(statement.body, {.parent = &scope}), output);
        break;
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Value capture(const std::vector<Statement>& body, Scope scope) {
    std::string output;
    run(body, scope, output);
    return heap_.make_string(std::move(output));
  }

  bool holds(const Statement& statement, Scope& scope) {
    line_ = statement.line;
    return !statement.condition || evaluate(*statement.condition, scope).truthy();
  }

  Flow run_loop(const Statement& statement, Scope& scope, std::string& output) {
    Scope pass = {.parent = &scope};
    std::vector<Value> items = iterate(heap_, evaluate(statement.value, scope));
    if (statement.condition) {
      std::erase_if(items, [&](Value item) {
        assign(statement.target, item, pass);
        return !holds(statement, pass);
      });
    }
    // Jinja runs the else block unless some pass reached the end of the body.
    bool any_pass_ended = false;
    Loop* loop = heap_.make_loop(std::move(items));
    for (int64_t index = 0; index < std::ssize(loop->items); ++index) {
      loop->index = index;
      pass.variables.entries.assign(1, {std::string_view("loop"), loop});
      assign(statement.target, loop->items[index], pass);
      const Flow flow = run(statement.body, pass, output);
      if (flow == Flow::kBreak) break;
      if (flow == Flow::kNext) any_pass_ended = true;
    }
    pass.variables.entries.clear();
    return any_pass_ended ? Flow::kNext : run(statement.otherwise, pass, output);
  }

  void assign(const Expression& target, Value value, Scope& scope) {
    const std::string_view name = target.text;
    if (target.kind == Expression::Kind::kVariable) {
      set_entry(heap_, scope.variables, name, value);
    } else if (target.kind == Expression::Kind::kAttribute) {
      const Value object = evaluate(target.operands[0], scope);
      if (object.name_space() == nullptr) object.fail_expected("a namespace");
      set_entry(heap_, *object.name_space(), name, value);
    } else {
      const std::vector<Value> items = iterate(heap_, value);
      if (items.size() != target.operands.size()) {
        fail_input("{} values cannot be unpacked into {}", items.size(), target.operands.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
    }
  }

  Value look_up(std::string_view name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->parent) {
      heap_.spend_bytes(2 * scope->variables.entries.size());
      for (const auto& [key, value] : scope->variables.entries) {
        if (key.string() == name) return value;
      }
    }
    return Undefined{name};
  }

  Value evaluate(const Expression& expression, Scope& scope) {
    using enum Expression::Kind;
    const DepthGuard level = heap_.descend();
    const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case kConstant:
        return expression.constant;
      case kString:
        return std::string_view(expression.text);
      case kVariable:
        return look_up(expression.text, scope);
      case kAttribute:
        return get_attribute(heap_, operand(0), expression.text);
      case kNot:
        return !operand(0).truthy();
      case kAnd:
      case kOr: {
        const Value left = operand(0);
        return left.truthy() == (expression.kind == kOr) ? left : operand(1);
      }
      case kConditional:
        if (operand(1).truthy()) return operand(0);
        return expression.operands.size() > 2 ? operand(2) : Undefined{"the missing else"};
      case kChain:
      case kComparison:
        return evaluate_chain(expression, scope);
      default:
        return evaluate_eager(expression, scope);
    }
  }

  Value evaluate_chain(const Expression& chain, Scope& scope) {
    const bool compares = chain.kind == Expression::Kind::kComparison;
    Value left = evaluate(chain.operands[0], scope);
    for (size_t i = 0; i < chain.operators.size(); ++i) {
      const Value right = evaluate(chain.operands[i + 1], scope);
      const Value result = apply(heap_, chain.operators[i], left, right);
      if (compares && !result.truthy()) return false;
      left = compares ? right : result;
    }
    return compares ? true : left;
  }

  // The kinds of expression that evaluate all their operands first.
  Value evaluate_eager(const Expression& expression, Scope& scope) {
    using enum Expression::Kind;
    std::vector<Value> values;
    values.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands)
      values.push_back(evaluate(operand, scope));
    switch (expression.kind) {
      case kList:
        return heap_.make_list(std::move(values));
      case kTuple:
        return heap_.make_list(std::move(values), List::Kind::kTuple);
      case kDict: {
        Dict* dict = heap_.make_dict();
        for (size_t i = 0; i < values.size(); i += 2) {
          set_entry(heap_, *dict, values[i], values[i + 1]);
        }
        return dict;
      }
      case kItem:
        return get_item(heap_, values[0], values[1]);
      case kSlice:
        return get_slice(heap_, values[0], values[1], values[2], values[3]);
      case kBuiltinCall:
        return expression.builtin->call(heap_, values[0],
                                        name_arguments(expression, std::span(values).subspan(1)));
      default:
        return call_named(expression.text, name_arguments(expression, values), scope);
    }
  }

  static Arguments name_arguments(const Expression& call, std::span<const Value> values) {
    const size_t positional = values.size() - call.keywords.size();
    Arguments arguments = {.positional = {values.begin(), values.begin() + positional}};
    for (size_t i = 0; i < call.keywords.size(); ++i) {
      arguments.keywords.emplace_back(call.keywords[i], values[positional + i]);
    }
    return arguments;
  }

  Value call_named(std::string_view name, Arguments arguments, Scope& scope) {
    const Value callee = look_up(name, scope);
    if (!callee.is<Callable>()) callee.fail_expected("a macro or function");
    if (const Statement* macro = callee.get_if<Callable>()->macro) {
      return call_macro(*macro, arguments);
    }
    return find_builtin(Builtin::Kind::kFunction, name).call(heap_, {}, std::move(arguments));
  }

  Value call_macro(const Statement& macro, const Arguments& arguments) {
    Scope scope = {.parent = &top_};
    size_t used = 0;
    for (size_t i = 0; i < macro.parameters.size(); ++i) {
      const Statement::Parameter& parameter = macro.parameters[i];
      const std::string_view name = parameter.name;
      const auto keyword = std::find_if(arguments.keywords.begin(), arguments.keywords.end(),
                                        [&](const auto& given) { return given.first == name; });
      heap_.spend_steps(arguments.keywords.size());
      Value value = Undefined{name};
      if (i < arguments.positional.size() || keyword != arguments.keywords.end()) {
        value = i < arguments.positional.size() ? arguments.positional[i] : keyword->second;
        ++used;
      } else if (parameter.fallback) {
        value = evaluate(*parameter.fallback, scope);
      }
      set_entry(heap_, scope.variables, name, value);
    }
    if (used != arguments.positional.size() + arguments.keywords.size()) {
      fail_input("the macro '{}' got an argument that it does not take", macro.target.text);
    }
    const int caller_line = line_;
    const Value result = capture(macro.body, std::move(scope));
    line_ = caller_line;
    return result;
  }

  Heap& heap_;
  int& line_;
  Scope top_;
};

}  // namespace

std::string evaluate_template(Heap& heap, const std::vector<Statement>& body, const Dict& variables,
                              int& line) {
  return Evaluator(heap, variables, line).render(body);
}

}  // namespace lockstep::jinja
