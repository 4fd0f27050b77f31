#include "api/grammar/gbnf.h"

#include <cctype>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "api/grammar/regex/cursor.h"
#include "base/error.h"

namespace lockstep::grammar {
namespace {

constexpr int kMaxGbnfDepth = 1000;

bool is_name_byte(char byte) {
  return std::isalnum(static_cast<uint8_t>(byte)) != 0 || byte == '_' || byte == '-' || byte == '.';
}

void skip_blanks_and_comments(SourceCursor& in) {
  for (;;) {
    in.take_while([](char byte) { return std::isspace(static_cast<uint8_t>(byte)) != 0; });
    if (!in.skip("#")) return;
    in.take_while([](char byte) { return byte != '\n' && byte != '\r'; });
  }
}

// Each method that takes a node reads its part of the syntax, adds a path from that node, and
// returns the path's end.
class GbnfParser {
 public:
  GbnfParser(NetworkBuilder& network, std::string_view text) : network_(network), in_(text) {}

  RuleId whole() {
    in_.skip("\xEF\xBB\xBF");  // The byte-order mark of a grammar that was read from a file.
    const RuleId root = named("root").id;
    for (skip_blanks_and_comments(in_); !in_.at_end();) definition();
    for (const auto& [name, rule] : rules_) {
      if (!rule.defined) fail_input("it does not define the rule {:.60}", name);
    }
    return root;
  }

 private:
  struct NamedRule {
    RuleId id;
    bool defined = false;
  };

  NamedRule& named(std::string_view name) {
    NamedRule& rule = rules_[name];
    if (!rule.id.valid()) rule.id = network_.rule();
    return rule;
  }

  bool skip(std::string_view word) {
    skip_blanks_and_comments(in_);
    return in_.skip(word);
  }

  void definition() {
    const std::string_view name = in_.take_while(is_name_byte);
    if (name.empty() || !skip("::=")) in_.reject("a rule must begin with its name and ::=");
    NamedRule& rule = named(name);
    if (std::exchange(rule.defined, true)) in_.reject("that rule is defined twice");
    network_.link(alternatives(network_.start_of(rule.id)), kRuleEnd);
  }

  NodeId alternatives(NodeId from) {
    const NodeId end = network_.node();
    do {
      NodeId at = from;
      while (!ends_sequence()) at = repeated(at);
      network_.link(at, end);
    } while (skip("|"));
    return end;
  }

  bool ends_sequence() {
    skip_blanks_and_comments(in_);
    SourceCursor ahead = in_;
    ahead.take_while(is_name_byte);
    skip_blanks_and_comments(ahead);
    return ahead.sees("::=") || in_.at_end() || in_.sees("|") || in_.sees(")");
  }

  NodeId repeated(NodeId from) {
    NodeId first = network_.node();
    NodeId last = element(first);
    for (;;) {
      skip_blanks_and_comments(in_);
      const std::optional<Repetition> times = in_.take_repetition();
      if (!times) break;
      const RuleId part = network_.rule();
      network_.link(network_.start_of(part), first);
      network_.link(last, kRuleEnd);
      first = network_.node();
      last = repeat(first, part, *times);
    }
    network_.link(from, first);
    return last;
  }

  NodeId repeat(NodeId from, RuleId part, Repetition times) {
    for (int32_t i = 0; i < times.least; ++i) from = network_.call(from, part);
    if (times.most == times.least) return from;
    const RuleId more =
        network_.rule(times.most == kUnbounded ? kUnbounded : times.most - times.least);
    const NodeId loop = network_.start_of(more);
    network_.link(loop, kRuleEnd);
    // A last call that ends the rule is a tail call, so `a ::= "x" a?` does not pile up.
    network_.link(network_.call(network_.count(loop), part), times.most == 1 ? kRuleEnd : loop);
    return network_.call(from, more);
  }

  NodeId element(NodeId from) {
    if (in_.skip("(=")) {
      group(network_.node());  // xgrammar's hint of what follows a rule. It rules nothing out.
      return from;
    }
    if (in_.skip("(")) return group(from);
    if (in_.skip("[")) return network_.character(from, bracketed());
    if (in_.skip("\"")) {
      while (!in_.skip("\"")) from = network_.character(from, CharSet(character()));
      return from;
    }
    const std::string_view name = in_.take_while(is_name_byte);
    if (name.empty()) in_.reject("a name, a string, a class or a parenthesis must come here");
    return name == "." ? network_.character(from, ~CharSet()) : network_.call(from, named(name).id);
  }

  NodeId group(NodeId from) {
    if (++depth_ > kMaxGbnfDepth) in_.reject("its groups nest too deeply");
    const NodeId end = alternatives(from);
    if (!skip(")")) in_.reject("a parenthesis is not closed");
    --depth_;
    return end;
  }

  CharSet bracketed() {
    const bool negated = in_.skip("^");
    std::vector<CharRange> ranges;
    while (!in_.skip("]")) {
      const char32_t first = character();
      ranges.push_back({first, !in_.sees("-]") && in_.skip("-") ? character() : first});
      if (ranges.back().last < first) in_.reject("a range must ascend");
    }
    const CharSet set(std::move(ranges));
    return negated ? ~set : set;
  }

  char32_t character() {
    if (in_.at_end() || in_.sees("\n")) in_.reject("a string or a class is not closed");
    if (!in_.skip("\\")) return in_.take();
    const char32_t letter = in_.take();
    if (letter >= 0x80 || std::isalnum(static_cast<int>(letter)) == 0) return letter;
    if (letter == 'x') return in_.take_hexadecimal(1, 8);
    if (letter == 'u') return in_.take_hexadecimal(4, 4);
    if (letter == 'U') return in_.take_hexadecimal(8, 8);
    const size_t control = std::string_view("abefnrtv0").find(static_cast<char>(letter));
    if (control == std::string_view::npos) in_.reject("GBNF has no such escape");
    return "\a\b\x1B\f\n\r\t\v\0"[control];
  }

  NetworkBuilder& network_;
  SourceCursor in_;
  std::map<std::string_view, NamedRule> rules_;
  int depth_ = 0;
};

}  // namespace

RuleId add_gbnf(NetworkBuilder& network, std::string_view text) {
  return GbnfParser(network, text).whole();
}

}  // namespace lockstep::grammar
