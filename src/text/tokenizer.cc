#include "text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/alphabet.h"
#include "text/bpe/definition.h"
#include "text/bpe/model.h"
#include "text/bpe/nfc.h"
#include "text/bpe/pre_tokenizer.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// Merging takes 20 bytes of memory for each byte of a word.
constexpr size_t kMaxWordBytes = size_t{2} << 20;
constexpr size_t kMaxTextTokens = size_t{1} << 22;

// What an added token matches, and decodes to.
std::string text_of(const bpe::AddedToken& token, bool nfc) {
  return token.normalized && nfc ? bpe::to_nfc(token.content) : token.content;
}

bpe::AddedTokenMatcher make_matcher(const bpe::Definition& definition, bool normalized) {
  std::vector<bpe::AddedToken> tokens;
  for (const bpe::AddedToken& token : definition.added_tokens) {
    if (token.normalized != normalized) continue;
    tokens.push_back(token);
    tokens.back().content = text_of(token, definition.nfc);
  }
  return bpe::AddedTokenMatcher(std::move(tokens));
}

}  // namespace

struct Tokenizer::Parts {
  struct Entry {
    std::string bytes;
    bool special = false;
  };

  explicit Parts(bpe::Definition definition)
      : raw_tokens(make_matcher(definition, false)),
        nfc(definition.nfc),
        normalized_tokens(make_matcher(definition, true)),
        pre_tokenizer(definition.pre_tokenizer),
        model(std::move(definition.model)),
        prefix(std::move(definition.prefix)),
        suffix(std::move(definition.suffix)),
        prefix_is_optional(definition.prefix_is_optional) {
    for (const auto& [spelling, id] : model.vocabulary()) add_entry(id, spelling, false);
    for (const bpe::AddedToken& token : definition.added_tokens) {
      add_entry(token.id, text_of(token, nfc), token.special);
      added_ids.emplace(token.content, token.id);
    }
  }

  void add_entry(Token id, std::string_view spelling, bool special) {
    if (id >= std::ssize(entries)) entries.resize(id + 1);
    entries[id] = {bpe::bytes_of_spelling(spelling), special};
  }

  bool has(Token id) const { return id >= 0 && id < std::ssize(entries); }

  // In the order in which they see a text.
  bpe::AddedTokenMatcher raw_tokens;
  bool nfc;
  bpe::AddedTokenMatcher normalized_tokens;
  bpe::PreTokenizer pre_tokenizer;
  bpe::Model model;
  std::vector<Token> prefix;
  std::vector<Token> suffix;
  bool prefix_is_optional;

  bpe::Vocabulary added_ids;
  std::vector<Entry> entries;  // By id.
};

Tokenizer::Tokenizer(const Json& definition, const Json& config)
    : parts_(std::make_unique<Parts>(bpe::read_definition(definition, config))) {}

Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (!is_utf8(text)) fail_input("the text is not valid UTF-8; convert it first");

  std::vector<Token> tokens;
  bpe::WordEncoder encoder(parts_->model);
  const bpe::PreTokenizer::WordSink encode_word = [&](std::string_view word) {
    if (word.size() > kMaxWordBytes) {
      fail_input("the text is too long: it has a word of {} bytes, and at most {} are allowed",
                 word.size(), kMaxWordBytes);
    }
    encoder.encode(word, tokens);
    if (tokens.size() > kMaxTextTokens) {
      fail_input("the text is too long: it has more than {} tokens; split it", kMaxTextTokens);
    }
  };
  parts_->raw_tokens.split(text, tokens, [&](std::string_view raw) {
    const std::string composed = parts_->nfc ? bpe::to_nfc(raw) : "";
    parts_->normalized_tokens.split(
        parts_->nfc ? composed : raw, tokens,
        [&](std::string_view plain) { parts_->pre_tokenizer.split(plain, encode_word); });
  });
  if (!add_special_tokens) return tokens;
  const std::vector<Token>& prefix = parts_->prefix;
  const bool has_prefix = !prefix.empty() && !tokens.empty() && tokens[0] == prefix[0];
  if (!has_prefix || !parts_->prefix_is_optional) {
    tokens.insert(tokens.begin(), prefix.begin(), prefix.end());
  }
  tokens.insert(tokens.end(), parts_->suffix.begin(), parts_->suffix.end());
  return tokens;
}

// Counts slices of the text one by one. A cut changes only the tokens next to it.
std::optional<std::string_view> Tokenizer::overlong_start(std::string_view text,
                                                          size_t count) const {
  constexpr size_t kSliceBytes = size_t{64} << 10;
  constexpr size_t kMostTokensPerCut = 64;
  constexpr size_t kBytesPerToken = 8;  // Twice that of prose, so that few prompts are read twice.
  if (text.size() <= std::max(count * kBytesPerToken, kSliceBytes)) return std::nullopt;
  for (size_t end = 0, seen = 0; end < text.size();) {
    const size_t begin = std::exchange(end, std::min(text.size(), end + kSliceBytes));
    while (end < text.size() && is_continuation_byte(text[end])) ++end;
    const size_t tokens = encode(text.substr(begin, end - begin), false).size();
    seen += tokens - std::min(tokens, kMostTokensPerCut);
    if (seen > count) return text.substr(0, end);
  }
  return std::nullopt;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special_tokens) const {
  std::string joined;
  for (const Token token : tokens) {
    if (!skip_special_tokens || !is_special(token)) joined += bytes(token);
  }
  return repair_utf8(joined);
}

std::string_view Tokenizer::bytes(Token token) const {
  return parts_->has(token) ? parts_->entries[token].bytes : std::string_view();
}

bool Tokenizer::is_special(Token token) const {
  return parts_->has(token) && parts_->entries[token].special;
}

std::optional<Token> Tokenizer::find(std::string_view spelling) const {
  const std::string key(spelling);
  const auto added = parts_->added_ids.find(key);
  return added == parts_->added_ids.end() ? parts_->model.find(key) : added->second;
}

int32_t Tokenizer::size() const {
  return static_cast<int32_t>(parts_->entries.size());
}

}  // namespace lockstep
