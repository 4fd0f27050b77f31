#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "api/grammar/parser.h"
#include "api/grammar/vocabulary.h"

namespace lockstep::grammar {

// The tokens that each state of one grammar allows, found when first asked for and then kept. All
// requests with that grammar share it, from one thread at a time.
class TokenMasks {
 public:
  // Both outlive it.
  TokenMasks(const Network& network, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), parser_(network) {}

  ParseState start(Budget& budget) { return parser_.start(budget); }
  ParseState after(ParseState state, Token token, Budget& budget);  // Not valid unless allowed.
  // `output` is what has led to `state`.
  TokenMask allowed(ParseState state, std::span<const Token> output, Budget& budget);

  int64_t bytes() const { return parser_.bytes() + bytes_; }

 private:
  using States = std::vector<ParseState>;

  const TokenMask& mask_of(ParseState state, Budget& budget);
  void add_allowed(const TokenTrie& trie, ParseState state, TokenMask& mask, Budget& budget);
  int32_t plain_run(ParseState state, Budget& budget);
  const std::optional<States>& after_plain_character(ParseState state, Budget& budget);
  std::optional<States> after_every(const States& states, CharRange bytes, Budget& budget);

  const Vocabulary& vocabulary_;
  Parser parser_;
  std::unordered_map<ParseState, TokenMask> masks_;
  std::unordered_map<ParseState, std::optional<States>> after_plain_;
  int64_t bytes_ = 0;
};

}  // namespace lockstep::grammar
