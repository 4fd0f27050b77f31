// Masks over tokens of many bytes, and the limits on what a grammar may cost.
#include <gtest/gtest.h>

#include <set>

#include "api/grammar/compiler.h"
#include "api/grammar/format_rules.h"
#include "api/harness.h"
#include "base/json.h"
#include "base/random.h"
#include "support/errors.h"
#include "text/text_model.h"
#include "text/utf8.h"

namespace lockstep::test {
namespace {

using grammar::matching_ebnf;
using grammar::matching_regex;
using grammar::matching_schema;

constexpr const char* kAmbiguous = "root ::= s\ns ::= s s s s | s s s | s s | [a-z ]";

grammar::Compiler byte_compiler(grammar::GrammarLimits limits) {
  return {byte_model().text->tokenizer(), kEos + 1, {kEos}, limits};
}

// Every byte, and random runs of up to 40 pieces of text and of characters. Token 0 ends a reply.
Tokenizer tokenizer_of_fragments() {
  std::vector<std::string> spellings;  // Byte-level BPE's, for each byte.
  for (char32_t byte = 0, spare = 0x100; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    append_character(spellings.emplace_back(), printable ? byte : spare++);
  }
  const std::vector<std::string> pieces{"a", "b",  " ", "한", "1",  ",",    "\"",   "\\",
                                        "n", "\n", ":", "}",  "</", "\xED", "\x95", "\u2028"};
  std::set<std::string> tokens(spellings.begin(), spellings.end());
  for (uint64_t key = 0; tokens.size() < 700; ++key) {
    std::string token;
    for (uint64_t i = random_bits(key, 0) % (key % 4 < 2 ? 4 : 40) + 1; i > 0; --i) {
      const std::string& piece = pieces[random_bits(key, i) % (key % 2 == 0 ? 6 : pieces.size())];
      for (const uint8_t byte : piece) token += spellings[byte];
    }
    tokens.insert(token);
  }
  Json definition = Json::parse(R"({"decoder": {"type": "ByteLevel"},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
    "added_tokens": [{"id": 0, "content": "<eos>", "special": true, "normalized": false}],
    "model": {"type": "BPE", "merges": [], "vocab": {"<eos>": 0}}})");
  for (Token id = 0; const std::string& token : tokens) definition["model"]["vocab"][token] = ++id;
  return {definition, Json::object()};
}

TEST(GrammarMasks, HoldExactlyTheTokensWhoseBytesMayFollow) {
  const Tokenizer tokenizer = tokenizer_of_fragments();
  const grammar::Vocabulary vocabulary(tokenizer, tokenizer.size(), {0});
  grammar::Budget budget(600);
  for (const grammar::Format& format :
       {matching_schema(R"({"type": "string", "minLength": 3, "maxLength": 37})", {}),
        matching_schema(R"({"type": "object"})", {}), matching_regex("[^,]{2,14},.{0,9}"),
        matching_regex("(?!.*ab).*"), grammar::text_through("a,")}) {
    const grammar::Network network = network_of(format, vocabulary.writable_bytes, budget);
    grammar::TokenMasks masks(network, vocabulary);
    grammar::ParseState state = masks.start(budget);
    for (uint64_t step = 0; step < 40; ++step) {
      const TokenMask mask = masks.allowed(state, {}, budget);
      std::vector<grammar::ParseState> next;
      for (Token token = 1; token < tokenizer.size(); ++token) {
        const grammar::ParseState after = masks.after(state, token, budget);
        ASSERT_EQ(has(mask, token), after.valid()) << format.json << tokenizer.bytes(token);
        if (after.valid()) next.push_back(after);
      }
      ASSERT_TRUE(has(mask, 0) || !next.empty()) << "a dead end in " << format.json;
      state = next.empty() ? masks.start(budget) : next[random_bits(7, step) % next.size()];
    }
  }
}

TEST(GrammarMasks, AreTheSameForARequestThatIsSubmittedAgainOrWhoseGrammarForgets) {
  const grammar::Format format = matching_schema(R"({"items": {"maxLength": 3}})", {});
  const std::string_view text = R"([["a"], "abc", {"b": 1}, "ab)";
  const std::vector<Token> output(text.begin(), text.end());
  grammar::Compiler compiler = byte_compiler({});
  grammar::Compiler forgetful = byte_compiler({.learned_bytes = 0});
  const auto stepwise = forgetful.compile(format)->make_constraint();
  for (size_t length = 0; length <= output.size(); ++length) {
    const auto so_far = std::span(output).first(length);
    stepwise->request_mask(so_far, {});  // As if the cell had restarted before the answer.
    EXPECT_EQ(mask_after(*stepwise, so_far),
              mask_after(*compiler.compile(format)->make_constraint(), so_far));
  }
}

TEST(GrammarMasks, AfterDraftsAreThoseAfterTheSameOutputAndCommitToNothing) {
  grammar::Compiler compiler = byte_compiler({});
  const auto compiled = compiler.compile(matching_regex("a[bc]d[0-9]"));
  const auto constraint = compiled->make_constraint();
  constraint->request_mask({{'a'}}, {{'b', 'd', 'x', '1'}});
  while (!constraint->take_mask()) constraint->wait_until(Clock::now() + Milliseconds(100));
  EXPECT_EQ(constraint->take_draft_masks(),
            (std::vector{mask_after(*compiled->make_constraint(), {{'a', 'b'}}),
                         mask_after(*compiled->make_constraint(), {{'a', 'b', 'd'}})}));
  EXPECT_TRUE(has(mask_after(*constraint, {{'a', 'c'}}), 'd'));
  EXPECT_TRUE(constraint->take_draft_masks().empty());
}

TEST(GrammarLimits, ACostlyRequestFailsAloneAndOthersGetTheirMasksMeanwhile) {
  grammar::Compiler compiler = byte_compiler({.reserve_seconds = 0.05, .seconds_per_token = 0});
  const auto ambiguous = compiler.compile(matching_ebnf(kAmbiguous));
  const std::vector<Token> long_output(2000, 'a');
  // Together they have 100 s of work.
  std::vector<std::shared_ptr<Constraint>> costly(2000);
  for (auto& constraint : costly)
    (constraint = ambiguous->make_constraint())->request_mask(long_output, {});
  EXPECT_TRUE(allows(*compiler.compile(matching_regex("[a-z]+"))->make_constraint(), "plain"));
  EXPECT_FALSE(costly.back()->take_mask());
  costly.resize(1);
  EXPECT_TRUE(fails_with([&] { mask_after(*costly[0], long_output); }, {"too slow"}));
  EXPECT_TRUE(has(mask_after(*ambiguous->make_constraint(), {{'a'}}), kEos));
}

TEST(GrammarLimits, CompilingStopsAtItsBudgetAndNamesThePlace) {
  const grammar::Format exponential =
      matching_schema(R"({"properties": {"v": {"not": {"pattern": "a.{40}b"}}}})", {});
  EXPECT_TRUE(fails_with([&] { byte_compiler({.compile_seconds = 0.05}).compile(exponential); },
                         {"schema.properties.v (not)", "0.05 s"}));
  for (const grammar::Format& format :
       {matching_regex("((a{999}){999}){999}"), matching_ebnf(R"(root ::= "a"{999999999})"),
        matching_schema(R"({"minItems": 999999999})", {})}) {
    EXPECT_TRUE(fails_with([&] { byte_compiler({.compile_bytes = 1 << 20}).compile(format); },
                           {"1.0 MiB"}));
  }
}

TEST(GrammarLimits, AHugeParserStateEndsAtTheLimitOnMemory) {
  const grammar::Format empty_repeats = matching_ebnf(R"(root ::= ("a"?){0,99999})");
  EXPECT_TRUE(fails_with([&] { byte_compiler({.compile_bytes = 1 << 20}).compile(empty_repeats); },
                         {"1.0 MiB"}));
}

TEST(GrammarLimits, UpperLimitsCostNothing) {
  grammar::Compiler compiler = byte_compiler({.compile_bytes = 4 << 20});
  const auto compiled = compiler.compile(matching_schema(
      R"({"maxItems": 2000000000, "items": {"maxLength": 2000000000, "pattern": "^a"}})", {}));
  EXPECT_TRUE(allows(*compiled->make_constraint(), R"(["ab", "a"])"));
}

TEST(GrammarLimits, AOneOfOverManyConstantsStaysSmall) {
  Json schema;
  for (int i = 0; i < 100; ++i) schema["oneOf"].push_back({{"const", fmt::format("{}th", i % 99)}});
  grammar::Compiler compiler = byte_compiler({.compile_bytes = 2 << 20});
  const auto compiled = compiler.compile(matching_schema(schema.dump(), {}));
  EXPECT_TRUE(allows(*compiled->make_constraint(), R"("98th")"));
  EXPECT_FALSE(allows(*compiled->make_constraint(), R"("0th")")) << "two branches have it";
}

TEST(GrammarLimits, OnlyUnusedGrammarsAreDroppedAndNewOnesWaitForRoom) {
  grammar::Compiler compiler = byte_compiler({.cache_bytes = 100'000});
  const auto large = [](int number) {
    return grammar::literal(std::string(2000, 'a') + std::to_string(number));
  };
  std::vector<std::shared_ptr<grammar::CompiledGrammar>> in_use;
  EXPECT_TRUE(fails_with(
      [&] {
        for (int i = 0; i < 20; ++i) in_use.push_back(compiler.compile(large(i)));
      },
      {"retry"}));
  in_use.resize(1);
  for (int i = 20; i < 40; ++i) compiler.compile(large(i));
  EXPECT_EQ(compiler.compile(large(0), grammar::WorkAllowance::kNone), in_use[0]);
  EXPECT_EQ(compiler.compile(large(20), grammar::WorkAllowance::kNone), nullptr);
}

}  // namespace
}  // namespace lockstep::test
