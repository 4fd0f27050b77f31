#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "api/grammar/network.h"
#include "api/grammar/regex/regex.h"

namespace lockstep::grammar {

enum class CharEncoding : uint8_t {
  kUtf8,
  kJsonString,  // What stands between the quotes, with escapes.
};

// Turns regular expressions into rules of a network.
class RegexRules {
 public:
  RegexRules(RegexPool& pool, NetworkBuilder& network) : pool_(pool), network_(network) {}

  // Adds a path that reads a match of `regex`, and returns its end.
  NodeId add(NodeId from, Regex regex, CharEncoding spelling = CharEncoding::kUtf8);

 private:
  RuleId rule_of(RegexPool::Limited limited, CharEncoding spelling);
  NodeId add_character(NodeId from, Regex characters, CharEncoding spelling);
  void define_json_character(NodeId start, const CharSet& set);
  NodeId add_code_unit(NodeId from, CharRange units);

  using Cache = std::map<std::pair<Regex, CharEncoding>, RuleId>;

  RegexPool& pool_;
  NetworkBuilder& network_;
  Cache strings_;
  Cache characters_;
};

}  // namespace lockstep::grammar
