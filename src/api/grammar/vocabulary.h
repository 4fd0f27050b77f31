#pragma once

#include <bitset>
#include <cstdint>
#include <vector>

#include "api/grammar/regex/char_set.h"
#include "plan/request.h"
#include "text/tokenizer.h"

namespace lockstep::grammar {

inline void add_token(TokenMask& mask, Token token) {
  mask[token / 8] = static_cast<char>(mask[token / 8] | 1 << token % 8);
}

inline bool has_token(const TokenMask& mask, Token token) {
  return (mask[token / 8] >> token % 8 & 1) != 0;
}

inline bool has_any_token(const TokenMask& mask) {
  return mask.find_first_not_of('\0') != TokenMask::npos;
}

// The characters that free text allows under nearly any grammar: all but the quote, the backslash,
// control characters, line separators and the bar in DeepSeek's markers.
const CharSet& plain_characters();

// A trie of tokens by their bytes, laid out depth first.
struct TokenTrie {
  struct Node {
    uint8_t byte = 0;
    int32_t depth = 0;        // The bytes before this one.
    int32_t subtree_end = 0;  // The index of the next node that does not descend from it.
    Token token = kNoToken;   // The one that ends here.
  };

  std::vector<Node> nodes;
};

// A model's tokens, as grammars see them. Immutable, so threads may share one.
//
// Nearly all tokens are a few plain characters. They are grouped by their length, so that a state
// that allows any so many plain characters can take a whole group without looking at its tokens.
struct Vocabulary {
  struct Group {
    int32_t max_characters = 0;
    TokenMask tokens;
    TokenTrie trie;
  };

  // `tokenizer` outlives it. An output that is complete ends with one of `end_tokens`.
  Vocabulary(const Tokenizer& tokenizer, int32_t size, const std::vector<Token>& end_tokens);

  const Tokenizer& tokenizer;
  std::vector<Group> plain_groups;  // From short to long.
  TokenTrie other_tokens;
  TokenMask end_tokens;
  TokenMask blank_tokens;           // Those that are only white space.
  std::bitset<256> writable_bytes;  // Those that are a token by themselves.
  size_t longest_token = 0;         // In bytes.
};

}  // namespace lockstep::grammar
