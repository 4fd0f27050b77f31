#include "text/bpe/pre_tokenizer.h"

#include <string>

namespace lockstep::bpe {
namespace {

constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

}  // namespace

PreTokenizer::PreTokenizer(const PreTokenizerDefinition& definition) {
  for (const Split& split : definition.splits) {
    passes_.push_back({Regex(split.pattern), split.keep_matches, split.keep_gaps});
  }
  if (definition.add_prefix_space) prefix_space_before_ = passes_.size();
  if (definition.use_gpt2_split) passes_.push_back({Regex(kGpt2Pattern), true, true});
}

void PreTokenizer::enter(size_t pass, std::string_view piece, const WordSink& on_word) const {
  if (piece.empty()) return;
  if (pass == prefix_space_before_ && piece[0] != ' ') {
    run(pass, " " + std::string(piece), on_word);
  } else {
    run(pass, piece, on_word);
  }
}

void PreTokenizer::run(size_t pass, std::string_view piece, const WordSink& on_word) const {
  if (pass == passes_.size()) {
    on_word(piece);
    return;
  }
  const auto& [regex, keep_matches, keep_gaps] = passes_[pass];
  for (size_t done = 0; done < piece.size();) {
    const std::string_view match = regex.find(piece, done).value_or(piece.substr(piece.size()));
    const size_t begin = match.data() - piece.data();
    if (keep_gaps) enter(pass + 1, piece.substr(done, begin - done), on_word);
    if (keep_matches) enter(pass + 1, match, on_word);
    done = begin + match.size();
  }
}

}  // namespace lockstep::bpe
