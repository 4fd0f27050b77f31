// The first byte picks a notation, and the rest is a regular expression, a GBNF grammar or a JSON
// schema. If it compiles, some tokens are drawn under it; a finished reply to a schema must be
// JSON.
#include <thread>
#include <tuple>

#include "api/grammar/compiler.h"
#include "base/file.h"
#include "base/json.h"
#include "base/random.h"
#include "base/wire.h"
#include "fuzz/fuzz.h"
#include "text/utf8.h"

namespace lockstep::test {
namespace {

constexpr size_t kMostTokens = 12;

TokenMask mask_after(Constraint& constraint, std::span<const Token> output) {
  constraint.request_mask(output, {});
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(100))) {
    if (std::optional<TokenMask> mask = constraint.take_mask()) return std::move(*mask);
  }
}

void check_json(const std::string& reply) {
  try {
    std::ignore = Json::parse(reply);
  } catch (const Json::out_of_range&) {
    return;  // JSON sets no limit to a number, but this parser does.
  }
}

}  // namespace

void fuzz_grammar(std::string_view input) {
  LOCKSTEP_CHECK(file_exists("tests/text/data"));
  static const Tokenizer tokenizer(read_json_file("tests/text/data/tokenizers/gpt2/tokenizer.json"),
                                   Json::object());
  const Token end = tokenizer.size();
  static grammar::Compiler compiler(tokenizer, end + 1, {end},
                                    {.compile_seconds = 0.3, .cache_bytes = int64_t{64} << 20});

  const size_t notation = take_choice(input, 3);
  const std::string source = repair_utf8(input);
  const auto constraint = compiler
                              .compile(notation == 0   ? grammar::matching_regex(source)
                                       : notation == 1 ? grammar::matching_ebnf(source)
                                                       : grammar::matching_schema(source, {}))
                              ->make_constraint();
  std::vector<Token> output;
  while (output.size() < kMostTokens) {
    const TokenMask mask = mask_after(*constraint, output);
    LOCKSTEP_CHECK(grammar::has_any_token(mask));
    if (grammar::has_token(mask, end)) {
      std::string reply;
      for (const Token token : output) reply += tokenizer.bytes(token);
      LOCKSTEP_CHECK(is_utf8(reply));
      if (notation == 2) check_json(reply);
    }
    auto token = static_cast<Token>(random_bits(hash_bytes(source), output.size()) % end);
    while (!grammar::has_token(mask, token)) token = (token + 1) % (end + 1);
    if (token == end) return;
    output.push_back(token);
  }
}

}  // namespace lockstep::test
