#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "base/json_fwd.h"

namespace lockstep {

// Byte-level BPE, giving the ids that the `tokenizers` library gives. Immutable, so threads may
// share one.
class Tokenizer {
 public:
  // `definition` is a tokenizer.json and `config` its tokenizer_config.json, or an empty object.
  // Throws an input error that names any component that we lack.
  Tokenizer(const Json& definition, const Json& config);
  ~Tokenizer();

  // `add_special_tokens` adds the BOS or EOS that the checkpoint asks for: true for a plain prompt,
  // false for a rendered chat. Throws an input error if `text` is not UTF-8, or passes a limit.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens) const;

  // If `text` has far more than `count` tokens: a start of it that already has more. The rest is
  // not read. If there is no result, `text` may still have more, and encode() is quick to tell.
  std::optional<std::string_view> overlong_start(std::string_view text, size_t count) const;

  // Always valid UTF-8: broken sequences become U+FFFD.
  std::string decode(std::span<const Token> tokens, bool skip_special_tokens) const;

  // May be part of a character. Empty for an id that the tokenizer does not have: models often
  // pad their vocabulary.
  std::string_view bytes(Token token) const;
  bool is_special(Token token) const;

  // The token that tokenizer.json spells this way.
  std::optional<Token> find(std::string_view spelling) const;

  int32_t size() const;  // The highest id plus one.

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace lockstep
