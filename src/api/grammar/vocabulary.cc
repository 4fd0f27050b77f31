#include "api/grammar/vocabulary.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "text/reply/markup.h"
#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr std::array kGroupLengths = {4, 8, 12, 16, 32};

using Spelled = std::pair<std::string_view, Token>;

// The reply decoder drops every other special token, so no grammar may count on its text.
bool is_markup(std::string_view text) {
  using namespace reply;
  return std::ranges::any_of(
      std::array{kThinkBegin,        kThinkEnd,        kDeepSeekCallsBegin, kDeepSeekCallsEnd,
                 kDeepSeekCallBegin, kDeepSeekCallEnd, kDeepSeekSeparator,  kDsmlCallsBegin,
                 kHermesCallBegin,   kHermesCallEnd,   kGraniteCallsBegin,  kGlmKeyBegin,
                 kGlmKeyEnd,         kGlmValueBegin,   kGlmValueEnd,        kKimiCallsBegin,
                 kKimiCallsEnd,      kKimiCallBegin,   kKimiArgumentsBegin, kKimiCallEnd},
      [&](std::string_view marker) { return contains(marker, text); });
}

// An index into kGroupLengths, or its size for a token that is in no group.
size_t group_of(std::string_view text) {
  if (!is_utf8(text)) return kGroupLengths.size();
  int characters = 0;
  for (size_t offset = 0; offset < text.size(); ++characters) {
    if (!plain_characters().contains(next_character(text, offset))) return kGroupLengths.size();
  }
  return std::ranges::lower_bound(kGroupLengths, characters) - kGroupLengths.begin();
}

TokenTrie trie_of(std::vector<Spelled> tokens) {
  std::ranges::sort(tokens);
  std::vector<TokenTrie::Node> nodes;
  std::vector<size_t> path;  // The nodes of the token before.
  const auto shorten_path = [&](size_t length) {
    for (; path.size() > length; path.pop_back()) {
      nodes[path.back()].subtree_end = static_cast<int32_t>(nodes.size());
    }
  };
  std::string_view before;
  for (const auto& [text, token] : tokens) {
    const size_t shared = std::ranges::mismatch(text, before).in1 - text.begin();
    shorten_path(std::min(shared, text.size() - 1));  // Two tokens of one text get a node each.
    while (path.size() < text.size()) {
      nodes.push_back({static_cast<uint8_t>(text[path.size()]), static_cast<int32_t>(path.size())});
      path.push_back(nodes.size() - 1);
    }
    nodes.back().token = token;
    before = text;
  }
  shorten_path(0);
  return {std::move(nodes)};
}

}  // namespace

const CharSet& plain_characters() {
  static const CharSet plain = ~CharSet(
      {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {0x7F, 0x9F}, {0x2028, 0x2029}, {U'｜', U'｜'}});
  return plain;
}

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int32_t size,
                       const std::vector<Token>& end_tokens)
    : tokenizer(tokenizer) {
  const TokenMask none(mask_words(size) * sizeof(uint32_t), '\0');
  this->end_tokens = blank_tokens = none;
  for (const Token token : end_tokens) {
    if (token >= 0 && token < size) add_token(this->end_tokens, token);
  }

  std::array<std::vector<Spelled>, kGroupLengths.size() + 1> groups;
  for (Token token = 0; token < size; ++token) {
    const std::string_view text = tokenizer.bytes(token);
    if (text.empty() || has_token(this->end_tokens, token)) continue;
    if (tokenizer.is_special(token) && !is_markup(text)) continue;
    groups[group_of(text)].emplace_back(text, token);
    if (text.find_first_not_of(" \n\r\t") == std::string_view::npos) add_token(blank_tokens, token);
    if (text.size() == 1) writable_bytes.set(static_cast<uint8_t>(text[0]));
    longest_token = std::max(longest_token, text.size());
  }
  for (size_t i = 0; i < kGroupLengths.size(); ++i) {
    Group& group = plain_groups.emplace_back(Group{kGroupLengths[i], none});
    for (const Spelled& spelled : groups[i]) add_token(group.tokens, spelled.second);
    group.trie = trie_of(std::move(groups[i]));
  }
  other_tokens = trie_of(std::move(groups.back()));
}

}  // namespace lockstep::grammar
