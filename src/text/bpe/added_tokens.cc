#include "text/bpe/added_tokens.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "text/bpe/regex.h"
#include "text/utf8.h"

namespace lockstep::bpe {
namespace {

// Whether a word character comes right before or right after text[begin, end).
bool touches_word(std::string_view text, size_t begin, size_t end) {
  static const Regex kWord(R"([\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\x{200C}\x{200D}Ⓐ-ⓩ🄰-🅉🅐-🅩🅰-🆉])");
  std::string neighbours;
  if (begin > 0) append_character(neighbours, previous_character(text, begin));
  if (end < text.size()) append_character(neighbours, next_character(text, end));
  return kWord.find(neighbours).has_value();
}

}  // namespace

AddedTokenMatcher::AddedTokenMatcher(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::sort(tokens_.begin(), tokens_.end(),
            [](const AddedToken& a, const AddedToken& b) { return a.content < b.content; });
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.content[0]));
}

const AddedToken* AddedTokenMatcher::longest_prefix(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  // The last token that does not sort after the text is either its longest prefix, or shares with
  // it every token that could be one.
  while (!text.empty()) {
    const auto after = std::upper_bound(
        tokens_.begin(), tokens_.end(), text,
        [](std::string_view value, const AddedToken& token) { return value < token.content; });
    if (after == tokens_.begin()) break;
    const std::string& content = (after - 1)->content;
    if (text.starts_with(content)) return &*(after - 1);
    const auto differs = std::mismatch(text.begin(), text.end(), content.begin(), content.end());
    text = text.substr(0, differs.first - text.begin());
  }
  return nullptr;
}

void AddedTokenMatcher::split(std::string_view text, std::vector<Token>& output,
                              const std::function<void(std::string_view)>& on_text) const {
  size_t done = 0;
  for (size_t begin = 0; begin < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(begin));
    const size_t end = begin + (token == nullptr ? 1 : token->content.size());
    if (token != nullptr && !(token->single_word && touches_word(text, begin, end))) {
      std::string_view before = text.substr(done, begin - std::min(begin, done));
      if (token->lstrip) before = trim_end(before);
      if (!before.empty()) on_text(before);
      output.push_back(token->id);
      // The search goes on from `end`, as in `tokenizers`, even into swallowed white space.
      done =
          token->rstrip ? text.size() - trim_start(text.substr(std::max(end, done))).size() : end;
    }
    begin = end;
  }
  if (done < text.size()) on_text(text.substr(done));
}

}  // namespace lockstep::bpe
