#include "api/grammar/format_rules.h"

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/field.h"
#include "api/grammar/gbnf.h"
#include "api/grammar/json/json_rules.h"
#include "api/grammar/regex/pattern.h"

namespace lockstep::grammar {
namespace {

// A format may have come from a router, so nothing in it is taken on trust.
std::string_view text_in(const Field& field) {
  if (!field.is_string()) field.reject("it must be a string");
  return *field.text();
}

// Each add method adds a path from a node, and returns its end.
class FormatRules {
 public:
  explicit FormatRules(Budget& budget)
      : network_(budget), budget_(budget), pool_(budget), regexes_(pool_, network_) {}

  Network finish(const Field& format, const std::bitset<256>& writable) {
    const RuleId root = network_.rule();
    network_.link(add(network_.start_of(root), format), kRuleEnd);
    needed_.emplace_back(root, "it");
    Network finished = network_.finish(root, writable);
    for (const auto& [rule, name] : needed_) {
      if (finished.can_finish(rule)) continue;
      fail_input("no reply can satisfy {}: look for rules that contradict each other or never end",
                 name);
    }
    return finished;
  }

 private:
  NodeId add(NodeId from, const Field& format) {
    const std::string_view type = text_in(format["type"]);
    if (type == "schema") return add_schema(from, format);
    if (format["text"].given()) return add_text(from, type, text_in(format["text"]));
    const std::vector<Field> parts = format["parts"].items(SIZE_MAX);
    if (type == "sequence") {
      for (const Field& part : parts) from = add(from, part);
      return from;
    }
    const NodeId end = network_.node();
    if (type == "one_of") {
      for (const Field& part : parts) network_.link(add(from, part), end);
    } else if (type == "separated" && parts.size() == 2) {
      const NodeId loop = network_.text(from, "");
      const NodeId after = add(loop, parts[0]);
      network_.link(add(after, parts[1]), loop);
      network_.link(after, end);
    } else {
      format.reject("it is no known kind of grammar");
    }
    return end;
  }

  NodeId add_text(NodeId from, std::string_view type, std::string_view text) {
    if (type == "literal") return network_.text(from, text);
    if (type == "text_without") return regexes_.add(from, strings_without(text));
    if (type == "text_through") {
      const Regex marker = pool_.literal(text);
      const Regex goes_on = pool_.containing(pool_.concat({marker, kAnyCharacter}));
      return regexes_.add(
          from, pool_.all_of({pool_.concat({kAnyString, marker}), pool_.complement(goes_on)}));
    }
    try {
      if (type == "regex") return regexes_.add(from, parse_pattern(pool_, text));
      return network_.call(from, add_gbnf(network_, text));
    } catch (const Error& error) {
      fail_input("the grammar is not valid: {}", error.what());
    }
  }

  NodeId add_schema(NodeId from, const Field& format) {
    if (!format["schema"].given()) format.reject("it must have a schema");
    const SchemaDocument document(*format["schema"].json(), std::string(text_in(format["name"])),
                                  format["strict"].boolean().value_or(true), budget_);
    const std::optional<std::string_view> forbidden = format["forbidden"].text();
    const JsonStyle style{white_space(format["blank"]), white_space(format["gap"]),
                          forbidden ? strings_without(*forbidden) : kAnyString};
    JsonRules rules(document, style, pool_, network_, regexes_, budget_);
    const std::string_view written_as = text_in(format["as"]);
    const RuleId rule = network_.rule();
    const NodeId start = network_.start_of(rule);
    network_.link(written_as == "dsml"     ? rules.add_dsml_parameters(start)
                  : written_as == "glm"    ? rules.add_glm_arguments(start)
                  : written_as == "object" ? rules.add_object(start)
                                           : rules.add_value(start),
                  kRuleEnd);
    needed_.emplace_back(rule, text_in(format["name"]));
    return network_.call(from, rule);
  }

  Regex strings_without(std::string_view pattern) {
    return pool_.complement(pool_.containing(parse_pattern(pool_, pattern)));
  }

  Regex white_space(const Field& pattern) {
    const Regex any = parse_pattern(pool_, R"([ \n\r\t]*)");
    if (!pattern.given()) return any;
    try {
      return pool_.all_of({any, parse_pattern(pool_, text_in(pattern))});
    } catch (const Error& error) {
      fail_input("whitespace_pattern is not valid: {}", error.what());
    }
  }

  NetworkBuilder network_;
  Budget& budget_;
  RegexPool pool_;
  RegexRules regexes_;
  // With their names in errors. A tool that cannot be called must not hide among those that can.
  std::vector<std::pair<RuleId, std::string_view>> needed_;
};

}  // namespace

Network network_of(const Format& format, const std::bitset<256>& writable, Budget& budget) {
  const JsonDocument document(format.json, "the grammar");
  return FormatRules(budget).finish(document.root(), writable);
}

}  // namespace lockstep::grammar
