#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

// The syntax tree of a template.
namespace lockstep::jinja {

struct Builtin;

struct Expression {
  enum class Kind : uint8_t {
    kConstant,     // `constant`: None, a bool or a number.
    kString,       // `text`.
    kVariable,     // Named by `text`.
    kList,         // The operands are the items.
    kTuple,        // Likewise.
    kDict,         // The operands are key, value, key, value...
    kAttribute,    // object.`text`
    kItem,         // object[key]
    kSlice,        // object[start:stop:step], with None for a part left out.
    kNot,          // One operand.
    kAnd,          // Two operands.
    kOr,           // Likewise.
    kChain,        // a + b - c, from the left, with `operators` between the operands.
    kComparison,   // a < b < c, likewise.
    kConditional,  // The operands are the value, the condition and perhaps the other value.
    kBuiltinCall,  // Of a filter, test or method. The first operand is its subject.
    kNamedCall,    // Of the macro or function named by `text`.
  };

  Kind kind = Kind::kConstant;
  std::string text;
  Value constant = None{};
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  std::vector<std::string> keywords;  // In a call, the names of the last operands.
  const Builtin* builtin = nullptr;
  int height = 1;
};

struct Statement {
  enum class Kind : uint8_t {
    kPrint,     // {{ value }}, and plain text.
    kIf,        // Runs the first statement of `body` whose condition holds or is absent.
    kBranch,    // Part of a kIf.
    kFor,       // {% for target in value if condition %} body {% else %} otherwise
    kSet,       // {% set target = value %}
    kSetBlock,  // {% set target %} body
    kMacro,     // {% macro target(parameters) %} body
    kScope,     // {% generation %} body
    kBreak,
    kContinue,
  };

  struct Parameter {
    std::string name;
    std::optional<Expression> fallback;
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  Expression target;  // A variable, a namespace's attribute, or a tuple of targets.
  Expression value;
  std::optional<Expression> condition;
  std::vector<Parameter> parameters;
  std::vector<Statement> body;
  std::vector<Statement> otherwise;
};

}  // namespace lockstep::jinja
