#include "text/tokenizer.h"

#include <limits>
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

// Positions in a word are 32-bit, and normalisation can triple a text.
constexpr size_t kMaxTextBytes = std::numeric_limits<int32_t>::max() / 4;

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
        suffix(std::move(definition.suffix)) {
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

  bpe::Vocabulary added_ids;
  std::vector<Entry> entries;  // By id.
};

Tokenizer::Tokenizer(const Json& definition, const Json& config)
    : parts_(std::make_unique<Parts>(bpe::read_definition(definition, config))) {}

Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (text.size() > kMaxTextBytes) {
    fail_input("the text has {} bytes; at most {} can be tokenized", text.size(), kMaxTextBytes);
  }
  if (!is_utf8(text)) fail_input("the text is not valid UTF-8; convert it first");

  std::vector<Token> tokens;
  if (add_special_tokens) tokens = parts_->prefix;
  bpe::WordEncoder encoder(parts_->model);
  const bpe::PreTokenizer::WordSink encode_word = [&](std::string_view word) {
    encoder.encode(word, tokens);
  };
  parts_->raw_tokens.split(text, tokens, [&](std::string_view raw) {
    const std::string composed = parts_->nfc ? bpe::to_nfc(raw) : "";
    parts_->normalized_tokens.split(
        parts_->nfc ? composed : raw, tokens,
        [&](std::string_view plain) { parts_->pre_tokenizer.split(plain, encode_word); });
  });
  if (add_special_tokens) tokens.insert(tokens.end(), parts_->suffix.begin(), parts_->suffix.end());
  return tokens;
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
