#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "text/bpe/definition.h"
#include "text/bpe/regex.h"

namespace lockstep::bpe {

// Cuts a text into words. No merge crosses from one word to the next.
class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  explicit PreTokenizer(const PreTokenizerDefinition& definition);

  void split(std::string_view text, const WordSink& on_word) const { enter(0, text, on_word); }

 private:
  struct Pass {
    Regex regex;
    bool keep_matches;
    bool keep_gaps;
  };

  void enter(size_t pass, std::string_view piece, const WordSink& on_word) const;
  void run(size_t pass, std::string_view piece, const WordSink& on_word) const;

  std::vector<Pass> passes_;
  std::optional<size_t> prefix_space_before_;  // The index of a pass, or their count.
};

}  // namespace lockstep::bpe
