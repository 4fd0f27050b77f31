#include "api/grammar/token_masks.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

namespace lockstep::grammar {
namespace {

// JSON allows any amount of white space, and a weak model can go on indenting for ever.
constexpr size_t kMaxBlankTokens = 16;
// Beyond so many states, walking the tokens is cheaper than proving that all are allowed.
constexpr size_t kMaxPlainStates = 256;
constexpr int64_t kBytesPerEntry = 96;

// Word by word, which compilers do not make of a loop over the bytes of two strings.
void combine_masks(TokenMask& mask, const TokenMask& other, auto operation) {
  char* const target = mask.data();
  const char* const source = other.data();
  for (size_t at = 0, size = mask.size(); at < size; at += sizeof(uint32_t)) {
    uint32_t a = 0;
    uint32_t b = 0;
    std::memcpy(&a, target + at, sizeof(a));
    std::memcpy(&b, source + at, sizeof(b));
    a = operation(a, b);
    std::memcpy(target + at, &a, sizeof(a));
  }
}

void add_once(std::vector<ParseState>& states, ParseState state) {
  if (std::ranges::find(states, state) == states.end()) states.push_back(state);
}

}  // namespace

ParseState TokenMasks::after(ParseState state, Token token, Budget& budget) {
  for (const uint8_t byte : vocabulary_.tokenizer.bytes(token)) {
    if (state.valid()) state = parser_.read(state, byte, budget);
  }
  return state;
}

TokenMask TokenMasks::allowed(ParseState state, std::span<const Token> output, Budget& budget) {
  const TokenMask& mask = mask_of(state, budget);
  const auto is_blank = [&](Token token) { return has_token(vocabulary_.blank_tokens, token); };
  if (output.size() < kMaxBlankTokens ||
      !std::ranges::all_of(output.last(kMaxBlankTokens), is_blank) ||
      after_plain_character(state, budget)) {
    return mask;
  }
  TokenMask others = mask;
  combine_masks(others, vocabulary_.blank_tokens, [](uint32_t a, uint32_t b) { return a & ~b; });
  return has_any_token(others) ? others : mask;
}

const TokenMask& TokenMasks::mask_of(ParseState state, Budget& budget) {
  if (const auto known = masks_.find(state); known != masks_.end()) return known->second;
  TokenMask mask(vocabulary_.end_tokens.size(), '\0');
  if (parser_.is_complete(state)) mask = vocabulary_.end_tokens;
  const int32_t run = plain_run(state, budget);
  for (const Vocabulary::Group& group : vocabulary_.plain_groups) {
    if (group.max_characters <= run) {
      combine_masks(mask, group.tokens, std::bit_or());
    } else {
      add_allowed(group.trie, state, mask, budget);
    }
  }
  add_allowed(vocabulary_.other_tokens, state, mask, budget);
  bytes_ += kBytesPerEntry + std::ssize(mask);
  return masks_[state] = std::move(mask);
}

void TokenMasks::add_allowed(const TokenTrie& trie, ParseState state, TokenMask& mask,
                             Budget& budget) {
  States at_depth(vocabulary_.longest_token + 1);
  at_depth[0] = state;
  for (size_t i = 0, end = trie.nodes.size(); i < end;) {
    const TokenTrie::Node& node = trie.nodes[i];
    const ParseState next = parser_.next(at_depth[node.depth], node.byte, budget);
    if (!next.valid()) {
      i = node.subtree_end;
      continue;
    }
    at_depth[node.depth + 1] = next;
    if (node.token != kNoToken) add_token(mask, node.token);
    ++i;
  }
}

// A number of characters such that any so many plain ones may follow.
int32_t TokenMasks::plain_run(ParseState state, Budget& budget) {
  const int32_t enough = vocabulary_.plain_groups.back().max_characters;
  States reached{state};  // Breadth first.
  size_t visited = 0;
  for (int32_t run = 0; run < enough; ++run) {
    for (const size_t end = reached.size(); visited < end; ++visited) {
      const std::optional<States>& targets = after_plain_character(reached[visited], budget);
      if (!targets || reached.size() > kMaxPlainStates) return run;
      for (const ParseState target : *targets) add_once(reached, target);
    }
  }
  return enough;
}

// The states to which the plain characters lead, unless one of those is not allowed.
const std::optional<TokenMasks::States>& TokenMasks::after_plain_character(ParseState state,
                                                                           Budget& budget) {
  static const std::vector<DigitRanges> spellings = utf8_spellings(plain_characters());
  if (const auto known = after_plain_.find(state); known != after_plain_.end())
    return known->second;
  bytes_ += kBytesPerEntry;
  States all;
  for (const DigitRanges& spelling : spellings) {
    std::optional<States> reached = States{state};
    for (const CharRange bytes : spelling) {
      reached = after_every(*reached, bytes, budget);
      if (!reached) return after_plain_[state];
    }
    for (const ParseState target : *reached) add_once(all, target);
  }
  return after_plain_[state] = std::move(all);
}

std::optional<TokenMasks::States> TokenMasks::after_every(const States& states, CharRange bytes,
                                                          Budget& budget) {
  States targets;
  for (const ParseState state : states) {
    for (char32_t byte = bytes.first; byte <= bytes.last; ++byte) {
      const ParseState target = parser_.next(state, byte, budget);
      if (!target.valid() || targets.size() > kMaxPlainStates) return std::nullopt;
      if (targets.empty() || target != targets.back()) add_once(targets, target);
    }
  }
  return targets;
}

}  // namespace lockstep::grammar
