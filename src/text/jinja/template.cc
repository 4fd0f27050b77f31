#include "text/jinja/template.h"

#include <utility>

#include "base/error.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/json_values.h"
#include "text/jinja/parser.h"

namespace lockstep::jinja {
namespace {

// Runs `action(line)`, and puts the place before the message of any error.
template <class Action>
auto with_place(std::string_view name, Action action) {
  int line = 1;
  try {
    return action(line);
  } catch (const Error& error) {
    fail(error.kind(), "{}, line {}: {}", name, line, error.what());
  }
}

}  // namespace

Template::Template(std::string_view source, std::string name)
    : name_(std::move(name)), body_(with_place(name_, [&](int& line) {
        return std::make_shared<std::vector<Statement>>(parse_template(source, line));
      })) {}

std::string Template::render(const Json& variables) const {
  return with_place(name_, [&](int& line) {
    Heap heap;
    const Dict* dict = from_json(heap, variables).dict();
    LOCKSTEP_CHECK(dict != nullptr);
    return evaluate_template(heap, *body_, *dict, line);
  });
}

}  // namespace lockstep::jinja
