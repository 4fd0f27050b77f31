#include "text/bpe/tiktoken.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/crypto.h"
#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/bpe/alphabet.h"
#include "text/json_member.h"
#include "text/utf8.h"

namespace lockstep::bpe {
namespace {

constexpr Token kReservedTokens = 256;
// Finding a token's merges takes time in the square of its length. Kimi's longest has 256 bytes.
constexpr size_t kMostTokenBytes = 4096;

// Unicode 16's Han script. PCRE2's own \p{Han} also takes the punctuation that goes with it.
constexpr std::string_view kHan =
    R"([\x{2E80}-\x{2E99}\x{2E9B}-\x{2EF3}\x{2F00}-\x{2FD5}\x{3005}\x{3007}\x{3021}-\x{3029})"
    R"(\x{3038}-\x{303B}\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FA6D}\x{FA70}-\x{FAD9})"
    R"(\x{16FE2}\x{16FE3}\x{16FF0}\x{16FF1}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B739})"
    R"(\x{2B740}-\x{2B81D}\x{2B820}-\x{2CEA1}\x{2CEB0}-\x{2EBE0}\x{2EBF0}-\x{2EE5D})"
    R"(\x{2F800}-\x{2FA1D}\x{30000}-\x{3134A}\x{31350}-\x{323AF}])";

// Runs of Han stand alone, and other words end where their case goes from lower to upper.
std::string kimi_pattern() {
  const auto letter_or = [](std::string_view cased) {
    return fmt::format(R"((?:(?!{})[{}\p{{Lm}}\p{{Lo}}\p{{M}}]))", kHan, cased);
  };
  return fmt::format(
      R"({0}+|{1}{2}*{3}+{4}|{1}{2}+{3}*{4}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*)"
      R"(|\s*[\r\n]+|\s+(?!\S)|\s+)",
      kHan, R"([^\r\n\p{L}\p{N}]?)", letter_or(R"(\p{Lu}\p{Lt})"), letter_or(R"(\p{Ll})"),
      "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
}

// The bytes of each token, by rank.
std::vector<std::string> read_ranks(std::string_view model) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (model.starts_with(kByteOrderMark)) model.remove_prefix(kByteOrderMark.size());
  if (model.starts_with("version ")) {
    fail_input("it is a Git LFS pointer; run 'git lfs pull' in its folder");
  }
  std::vector<std::pair<size_t, std::string>> entries;
  for (const std::string_view line : split_words(model, "\r\n")) {
    const std::vector<std::string_view> words = split_words(line, " \t");
    if (words.empty()) continue;
    const std::optional<std::string> bytes = from_base64(words.front());
    size_t rank = 0;
    const std::string_view number = words.back();
    const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), rank);
    if (words.size() != 2 || !bytes || error != std::errc() ||
        end != std::to_address(number.end())) {
      fail_input("the line '{}' is not a token in base64 and its rank",
                 escape_controls(repair_utf8(line.substr(0, 60))));
    }
    if (bytes->size() > kMostTokenBytes) {
      fail_input("the token of rank {} has more than {} bytes", rank, kMostTokenBytes);
    }
    entries.emplace_back(rank, *bytes);
  }
  std::vector<std::string> tokens(entries.size());
  for (auto& [rank, bytes] : entries) {
    if (rank >= tokens.size() || !tokens[rank].empty()) {
      fail_input("its {} tokens must have each rank from 0 on once, but one has {}", tokens.size(),
                 rank);
    }
    tokens[rank] = std::move(bytes);
  }
  return tokens;
}

// tiktoken joins whichever neighbours make the token of the lowest rank. So every way to cut a
// token in two is a merge, in the order of the tokens. The order among one token's merges does not
// matter: its bytes always merge alike, so only one of them ever arises.
ModelDefinition model_of(const std::vector<std::string>& tokens) {
  ModelDefinition model{.ignore_merges = true};
  std::unordered_map<std::string_view, Token> ranks(tokens.size());
  for (Token rank = 0; const std::string& token : tokens) {
    if (const auto [known, is_new] = ranks.emplace(token, rank); !is_new) {
      fail_input("the ranks {} and {} have the same token", known->second, rank);
    }
    model.vocabulary.emplace(spell_bytes(token), rank++);
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (ranks.contains(std::string(1, static_cast<char>(byte)))) continue;
    fail_input("it has no token for the byte {:#04x}; download or copy it again", byte);
  }
  for (Token rank = 0; const std::string_view token : tokens) {
    for (size_t cut = 1; cut < token.size(); ++cut) {
      const auto left = ranks.find(token.substr(0, cut));
      const auto right = left == ranks.end() ? left : ranks.find(token.substr(cut));
      if (right != ranks.end()) model.merges.push_back({left->second, right->second, rank});
    }
    ++rank;
  }
  return model;
}

// The ids after the ranks are all added tokens. The config names some of them.
std::vector<AddedToken> reserved_tokens(const Json& config, Token first) {
  std::vector<AddedToken> tokens;
  for (Token id = first; id < first + kReservedTokens; ++id) {
    tokens.push_back({fmt::format("<|reserved_token_{}|>", id), id, /*special=*/true});
  }
  for (const AddedToken& named : read_config_tokens(config, {})) {
    if (named.id < first || named.id >= first + kReservedTokens) {
      fail_input(
          "it has {} tokens, so tokenizer_config.json cannot give {} the id {}; download or copy "
          "both again",
          first, named.content, named.id);
    }
    tokens[named.id - first] = {named.content, named.id, named.special};
  }
  return tokens;
}

}  // namespace

Definition read_tiktoken(std::string_view model, const Json& config) {
  // Other models' files of this name need other patterns.
  if (const Json& name = member(config, "tokenizer_class"); name != "TikTokenTokenizer") {
    fail_input(
        "tokenizer_config.json has the tokenizer_class {}, but lockstep reads only Kimi's "
        "TikTokenTokenizer from such a file",
        dump_json(name));
  }
  const std::vector<std::string> tokens = read_ranks(model);
  ModelDefinition ranks = model_of(tokens);
  return {.cuts_long_text = true,
          .added_tokens = reserved_tokens(config, static_cast<Token>(tokens.size())),
          .pre_tokenizer = {.splits = {{.pattern = kimi_pattern(), .keep_gaps = false}}},
          .model = std::move(ranks)};
}

std::string_view han_class() {
  return kHan;
}

void cut_long_text(std::string_view text, const std::function<void(std::string_view)>& on_part) {
  constexpr size_t kLongestPart = 400'000;
  constexpr size_t kLongestRun = 25'000;
  size_t begin = 0;
  size_t run = 0;
  bool in_spaces = false;
  for (size_t next = 0, count = 0; text.size() > kLongestRun && next < text.size(); ++count) {
    const size_t at = next;
    const char32_t character = next_character(text, next);
    // Python's isspace() also takes the four separators.
    const bool space = is_white_space(character) || (character >= 0x1c && character <= 0x1f);
    run = std::exchange(in_spaces, space) == space ? run + 1 : 1;
    if (run <= kLongestRun && (count == 0 || count % kLongestPart != 0)) continue;
    on_part(text.substr(begin, at - begin));
    begin = at;
    run = 1;
  }
  on_part(text.substr(begin));
}

}  // namespace lockstep::bpe
