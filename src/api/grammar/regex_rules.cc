#include "api/grammar/regex_rules.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <vector>

#include "text/reply/json_text.h"
#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

std::string usual_spelling(char32_t character, CharEncoding spelling) {
  std::string text;
  append_character(text, character);
  return spelling == CharEncoding::kUtf8 ? text : reply::escape_json(text);
}

}  // namespace

NodeId RegexRules::add(NodeId from, Regex regex, CharEncoding spelling) {
  RuleId& rule = strings_[{regex, spelling}];
  if (!rule.valid()) {
    rule = network_.rule();
    for (const RegexPool::Limited& choice : pool_.split_off_max_lengths(regex)) {
      network_.link(network_.call(network_.start_of(rule), rule_of(choice, spelling)), kRuleEnd);
    }
  }
  return network_.call(from, rule);
}

RuleId RegexRules::rule_of(RegexPool::Limited limited, CharEncoding spelling) {
  const RuleId rule = network_.rule(limited.max_length);
  std::unordered_map<Regex, NodeId> nodes;
  std::vector<std::pair<NodeId, const RegexPool::State*>> to_write{
      {network_.start_of(rule), &pool_.state(limited.regex, true)}};
  while (!to_write.empty()) {
    auto [from, state] = to_write.back();
    to_write.pop_back();
    if (state->accepts) network_.link(from, kRuleEnd);
    if (limited.max_length != kUnbounded) from = network_.count(from);
    for (const auto [characters, rest] : state->transitions) {
      NodeId& to = nodes[rest];
      if (!to.valid()) to_write.emplace_back(to = network_.node(), &pool_.state(rest, false));
      network_.link(add_character(from, characters, spelling), to);
    }
  }
  return rule;
}

// Where only one character may come, as in a key or an enum, it has only its usual spelling.
NodeId RegexRules::add_character(NodeId from, Regex characters, CharEncoding spelling) {
  const CharSet& set = pool_.set_of(characters);
  if (const auto only = set.only()) return network_.text(from, usual_spelling(*only, spelling));
  RuleId& rule = characters_[{characters, spelling}];
  if (!rule.valid()) {
    rule = network_.rule();
    if (spelling == CharEncoding::kJsonString) {
      define_json_character(network_.start_of(rule), set);
    } else {
      network_.link(network_.character(network_.start_of(rule), set), kRuleEnd);
    }
  }
  return network_.call(from, rule);
}

// Free text may have any escape. A class within ASCII has only those that JSON demands.
void RegexRules::define_json_character(NodeId start, const CharSet& set) {
  const CharSet never_bare({{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
  network_.link(network_.character(start, set & ~never_bare), kRuleEnd);

  const CharSet escaped = set.ranges().back().last < 0x80 ? set & never_bare : set;
  const NodeId after_backslash = network_.text(start, "\\");
  constexpr std::string_view kCharacters = "\"\\/\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  for (size_t i = 0; i < kLetters.size(); ++i) {
    if (!escaped.contains(kCharacters[i])) continue;
    network_.link(network_.text(after_backslash, kLetters.substr(i, 1)), kRuleEnd);
  }

  const NodeId after_u = network_.text(after_backslash, "u");
  for (const auto [first, last] : escaped.ranges()) {
    network_.link(add_code_unit(after_u, {first, std::min<char32_t>(last, 0xFFFF)}), kRuleEnd);
    if (last <= 0xFFFF) continue;
    const CharRange beyond{std::max<char32_t>(first, 0x10000) - 0x10000, last - 0x10000};
    for (const DigitRanges& pair : split_by_digits(beyond, 2, 10)) {
      const NodeId high = add_code_unit(after_u, {0xD800 + pair[0].first, 0xD800 + pair[0].last});
      const CharRange low{0xDC00 + pair[1].first, 0xDC00 + pair[1].last};
      network_.link(add_code_unit(network_.text(high, "\\u"), low), kRuleEnd);
    }
  }
}

// Four hexadecimal digits, in either case.
NodeId RegexRules::add_code_unit(NodeId from, CharRange units) {
  const NodeId end = network_.node();
  for (const DigitRanges& digits : split_by_digits(units, 4, 4)) {
    NodeId at = from;
    for (const auto [first, last] : digits) {
      const NodeId next = network_.node();
      if (first <= 9)
        network_.link_by_bytes(at, {'0' + first, '0' + std::min(last, U'\x09')}, next);
      for (const char32_t ten : {U'a', U'A'}) {
        if (last < 10) continue;
        network_.link_by_bytes(at, {ten + std::max(first, U'\x0A') - 10, ten + last - 10}, next);
      }
      at = next;
    }
    network_.link(at, end);
  }
  return end;
}

}  // namespace lockstep::grammar
