// Times the compiling of some grammars, and their masks along a reply: the first time, and again
// once they are known. Its argument is a model's folder, of which it reads the tokenizer.
#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

#include "api/grammar/format_rules.h"
#include "api/grammar/token_masks.h"
#include "base/error.h"
#include "base/json.h"

namespace lockstep::grammar {
namespace {

constexpr double kEndless = 1e9;

void measure(const char* name, const Format& format, const std::string& reply,
             const Vocabulary& vocabulary) {
  Budget budget(kEndless);
  const Network network = network_of(format, vocabulary.writable_bytes, budget);
  fmt::print("{:<24}{:>10.2f}", name, 1e3 * budget.seconds_used());
  TokenMasks masks(network, vocabulary);
  const std::vector<Token> tokens = vocabulary.tokenizer.encode(reply, false);
  for (int pass = 0; pass < 2; ++pass) {
    double total = 0;
    double worst = 0;
    ParseState state = masks.start(budget);
    for (const Token token : tokens) {
      Budget step(kEndless);
      LOCKSTEP_CHECK(has_token(masks.allowed(state, {}, step), token));
      state = masks.after(state, token, step);
      total += step.seconds_used();
      worst = std::max(worst, step.seconds_used());
    }
    fmt::print("{:>12.3f}{:>8.3f}", 1e3 * total / static_cast<double>(tokens.size()), 1e3 * worst);
  }
  fmt::print("\n");
}

void measure_all(const Tokenizer& tokenizer) {
  const Budget clock(kEndless);
  const Vocabulary vocabulary(tokenizer, tokenizer.size(), {});
  fmt::print("{} tokens, sorted in {:.0f} ms. Processor time in ms:\n", tokenizer.size(),
             1e3 * clock.seconds_used());
  fmt::print("{:<24}{:>10}{:>12}{:>8}{:>12}{:>8}\n", "", "compile", "new mask", "worst",
             "known mask", "worst");
  const std::string text =
      R"("The quick brown fox jumps over the lazy dog, and then it runs home.")";
  const auto schema = [&](const char* name, const char* json, const std::string& reply) {
    measure(name, matching_schema(json, {}), reply, vocabulary);
  };
  schema("any object", R"({"type":"object"})",
         R"({"name": )" + text + R"(, "n": [1, 2.5, {"a": null}]})");
  schema(
      "three properties",
      R"({"type":"object","required":["name","age","tags"],"properties":{"name":{"type":"string"},)"
      R"("age":{"type":"integer","minimum":0,"maximum":30},)"
      R"("tags":{"type":"array","items":{"type":"string"}}}})",
      R"({"name": )" + text + R"(, "age": 12, "tags": ["small", "brown"]})");
  schema("maxLength 100", R"({"type":"string","maxLength":100})", text);
  schema("pattern with a count", R"({"type":"string","pattern":"^[A-Za-z ,.]{1,100}$"})", text);
  schema("uri, maxLength 2083", R"({"type":"string","format":"uri","maxLength":2083})",
         R"("https://example.com/a/long/path?with=query")");
  measure("reasoning", text_through("</think>"), text + "</think>", vocabulary);
}

}  // namespace
}  // namespace lockstep::grammar

int main(int count, char** words) {
  using namespace lockstep;
  if (count != 2) return fmt::print(stderr, "usage: grammar_bench MODEL_FOLDER\n"), 2;
  const std::string folder = words[1];
  grammar::measure_all(Tokenizer(read_json_file(folder + "/tokenizer.json"),
                                 read_json_file(folder + "/tokenizer_config.json")));
}
