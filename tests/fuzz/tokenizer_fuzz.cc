// The input is a text for one of the test tokenizers, or a tokenizer.json, a zero byte and a text.
#include <array>
#include <memory>

#include "base/file.h"
#include "base/json.h"
#include "fuzz/fuzz.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace lockstep::test {
namespace {

// The first three change no text, so decoding must give it back.
constexpr std::array kNames = {"deepseek_v3", "gpt2", "llama3",
                               "deepseek_v2", "qwen", "rare_options"};
constexpr size_t kLossless = 3;

const Tokenizer& stored_tokenizer(size_t index) {
  static std::array<std::unique_ptr<const Tokenizer>, kNames.size()> loaded;
  if (!loaded[index]) {
    const std::string folder = fmt::format("tests/text/data/tokenizers/{}/", kNames[index]);
    LOCKSTEP_CHECK(file_exists(folder));
    loaded[index] =
        std::make_unique<const Tokenizer>(read_json_file(folder + "tokenizer.json"),
                                          read_json_file(folder + "tokenizer_config.json"));
  }
  return *loaded[index];
}

std::string round_trip(const Tokenizer& tokenizer, std::string_view text, bool add_special_tokens) {
  const std::vector<Token> tokens = tokenizer.encode(text, add_special_tokens);
  std::string decoded = tokenizer.decode(tokens, false);
  LOCKSTEP_CHECK(is_utf8(decoded));
  return decoded;
}

}  // namespace

void fuzz_tokenizer(std::string_view input) {
  if (input.starts_with('{')) {
    const Tokenizer tokenizer(parse_json(take_part(input), "the input"), Json::object());
    round_trip(tokenizer, repair_utf8(input), true);
    return;
  }
  const size_t index = take_choice(input, kNames.size());
  const std::string text = repair_utf8(input);
  const std::string decoded = round_trip(stored_tokenizer(index), text, false);
  const bool strips_white_space = contains(text, "[L]") || contains(text, "[R]");
  LOCKSTEP_CHECK(index >= kLossless || strips_white_space || decoded == text);
}

}  // namespace lockstep::test
