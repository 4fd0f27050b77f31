#pragma once

#include <bitset>
#include <functional>
#include <string_view>
#include <vector>

#include "base/ids.h"
#include "text/bpe/definition.h"

namespace lockstep::bpe {

// Finds added tokens in a text: the leftmost first, and of those the longest.
class AddedTokenMatcher {
 public:
  explicit AddedTokenMatcher(std::vector<AddedToken> tokens);

  // In the order of the text, appends each added token to `output` and hands each stretch between
  // them to `on_text`.
  void split(std::string_view text, std::vector<Token>& output,
             const std::function<void(std::string_view)>& on_text) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // Sorted by content.
  std::bitset<256> first_bytes_;
};

}  // namespace lockstep::bpe
