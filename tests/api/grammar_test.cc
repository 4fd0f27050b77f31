#include <gtest/gtest.h>

#include "api/grammar/compiler.h"
#include "api/grammar/reader.h"
#include "api/harness.h"
#include "base/random.h"
#include "support/errors.h"
#include "text/reply_decoder.h"
#include "text/text_model.h"

namespace lockstep::test {
namespace {

using grammar::Source;

const Tokenizer& bytes() {
  return byte_model().text->tokenizer();
}

std::shared_ptr<Constraint> compiled(const Source& source) {
  static grammar::Compiler compiler(bytes(), kEos + 1, {kEos}, {60, int64_t{1} << 30});
  return compiler.compile(source.format)->make_constraint();
}

std::shared_ptr<Constraint> constraint_of(std::string_view fields, ReplyFormat markup = {}) {
  const JsonDocument body(fields, "the request");
  const auto answer = grammar::read_answer_format(body.root());
  return compiled(*grammar::read_chat_format(body.root(), markup, answer.get()));
}

std::shared_ptr<Constraint> constraint_of_schema(std::string_view schema) {
  return constraint_of(fmt::format(R"({{"json_schema": {}}})", schema));
}

void expect_language(Constraint& constraint, std::initializer_list<std::string_view> members,
                     std::initializer_list<std::string_view> others) {
  for (const std::string_view text : members) EXPECT_TRUE(allows(constraint, text)) << text;
  for (const std::string_view text : others) EXPECT_FALSE(allows(constraint, text)) << text;
}

TEST(Grammar, EachFieldNamesItsLanguage) {
  expect_language(*constraint_of(R"({"regex": "[ab]+é\\d{2}"})"), {"abé42"},
                  {"é42", "aé4", "aé421"});
  expect_language(*constraint_of(R"({"ebnf": "root ::= \"(\" root? \")\""})"), {"(())"}, {"(()"});
  expect_language(*constraint_of(R"({"structured_outputs": {"choice": ["a.", "b"]}})"), {"a.", "b"},
                  {"ax", ""});
  expect_language(*constraint_of(R"({"response_format": {"type": "json_object"}})"),
                  {"{}", "{\n  \"a\": [1.5, {\"b\": null}]\n}"}, {"[]", "{a: 1}", "{} "});
  expect_language(*constraint_of(R"({"guided_json": "{\"type\": \"integer\", \"maximum\": 12}"})"),
                  {"12", "-40"}, {"13", "1.5"});
}

TEST(Grammar, PropertiesKeepTheirOrder) {
  const auto constraint = constraint_of_schema(R"({"type": "object", "required": ["z", "m"],
    "properties": {"z": {"type": "boolean"}, "a": {"$ref": "#"}, "m": {"enum": ["x", 2]}}})");
  expect_language(*constraint,
                  {R"({"z":true,"m":2})", R"({"z":true,"a":{"z":false,"m":"x"},"m":2})"},
                  {R"({"m":2,"z":true})", R"({"z":true})", R"({"z":true,"m":2,"b":1})"});
}

TEST(Grammar, AContainerWithoutAListTakesAnything) {
  expect_language(*constraint_of_schema(R"({"type": "object", "minProperties": 1})"),
                  {R"({"a": [1]})"}, {"{}"});
  expect_language(*constraint_of_schema(R"({"type": "array", "maxItems": 2})"), {R"([1, "a"])"},
                  {"[1, 2, 3]"});
}

TEST(Grammar, LengthsAndPatternsConcernAStringsCharactersAndNotItsSpelling) {
  expect_language(*constraint_of_schema(R"({"type": "string", "minLength": 1, "maxLength": 2})"),
                  {R"("é北")", R"("a")"}, {R"("")", R"("abc")", "\"\t\"", R"("\")"});
  expect_language(*constraint_of_schema(R"({"type": "string", "pattern": "^.[^é\\d]\\s\"$"})"),
                  {R"("\\^\t\"")", R"("北b \"")"},
                  {R"(""b \"")", R"("a1 \"")", R"("aé \"")", "\"ab\n\\\"\"", R"("ab "")"});
  expect_language(*constraint_of_schema(R"({"type": "string", "pattern": "[\\\\^_]"})"),
                  {R"("^")", R"("_")", R"("\\")"}, {R"("a")"});
}

TEST(Grammar, PropertiesNamedAsAnnotationsAreStillProperties) {
  const auto constraint = constraint_of_schema(R"({"prefixItems": [
    {"properties": {"title": {"type": "null"}}}, {"properties": {"title": {"type": "boolean"}}}]})");
  expect_language(*constraint, {R"([{"title":null},{"title":true}])"},
                  {R"([{"title":null},{"title":null}])"});
}

TEST(Grammar, RefusesWhatItCannotEnforceUnlessTheSchemaIsNotStrict) {
  for (const auto& [schema, keyword] : {
           std::pair{R"({"properties": {"a": {"uniqueItems": true}}})", "properties.a.uniqueItems"},
           {R"({"anyOf": [{"not": {}}]})", "anyOf[0].not"},
           {R"({"allOf": [{}, {}]})", "allOf"},
           {R"({"$ref": "other.json"})", "$ref"},
           {R"({"type": "object", "required": ["a"]})", "required"},
       }) {
    const auto read = [schema = schema](bool strict) {
      constraint_of(fmt::format(R"({{"response_format": {{"type": "json_schema",
        "json_schema": {{"schema": {}, "strict": {}}}}}}})",
                                schema, strict));
    };
    EXPECT_TRUE(fails_with([&] { read(true); }, {keyword, "cannot be enforced"}));
    read(false);
  }
  EXPECT_TRUE(allows(*constraint_of_schema(R"({"properties": {"not": {}}})"), R"({"not": 1})"));
}

TEST(Grammar, BadOnesAreInputErrors) {
  EXPECT_TRUE(fails_with([] { constraint_of(R"({"regex": "(a"})"); }, {"parenthesis"}));
  EXPECT_TRUE(fails_with([] { constraint_of(R"({"ebnf": "root ::= other"})"); }, {"other"}));
  EXPECT_TRUE(fails_with([] { constraint_of_schema(R"({"type": "text"})"); }, {"text"}));
  EXPECT_TRUE(fails_with([] { constraint_of(R"({"regex": "a", "ebnf": "b"})"); }, {"combined"}));
  const std::string huge = fmt::format(R"({{"regex": "{}"}})", std::string(300'000, 'a'));
  EXPECT_TRUE(fails_with([&] { constraint_of(huge); }, {"256.0 KiB"}));
}

TEST(Grammar, ConfinedWorkCannotHurtItsCaller) {
  const std::atomic<bool> go_on = false;
  const grammar::Confinement limits{1, 64 << 20};
  const auto spin = []() -> std::string {
    for (std::atomic<bool> ever = true; ever;) continue;
    return "";
  };
  EXPECT_EQ(run_confined([] { return std::string(1 << 20, 'a'); }, limits, go_on)->size(), 1 << 20);
  EXPECT_FALSE(run_confined([] { return std::string(1 << 30, 'a'); }, limits, go_on));
  EXPECT_FALSE(run_confined([]() -> std::string { std::abort(); }, limits, go_on));
  EXPECT_FALSE(run_confined(spin, limits, go_on));
  EXPECT_TRUE(fails_with([&] { run_confined(spin, limits, true); }, {"stopping"}));
}

TEST(Grammar, AMaskDependsOnlyOnTheOutput) {
  const auto constraint = constraint_of(R"({"regex": "ab|cd"})");
  const TokenMask after_a = constraint->allowed_after({{'a'}});
  EXPECT_TRUE(has(after_a, 'b'));
  EXPECT_EQ(constraint->allowed_after({{'a'}}), after_a);
  EXPECT_TRUE(has(constraint->allowed_after({{'c', 'd'}}), kEos));
  EXPECT_EQ(constraint->allowed_after({{'a'}}), after_a);
}

TEST(Grammar, EndsARunOfWhiteSpaceWhereItCan) {
  const std::string run(16, ' ');
  expect_language(*constraint_of(R"({"response_format": {"type": "json_object"}})"),
                  {"{" + run + "}"}, {"{\n" + run + "}"});
  EXPECT_TRUE(allows(*constraint_of(R"({"regex": " {32}a"})"), run + run + "a"));
}

TEST(Grammar, BeginsAfterReasoning) {
  constexpr const char* kFields = R"({"regex": "yes"})";
  expect_language(*constraint_of(kFields, {ReasoningStart::kAtOnce}),
                  {"No? </th</think>yes", "</think>\n\nyes"},
                  {"yes", "</think>no</think>yes", "a</think>"});
  expect_language(*constraint_of(kFields, {ReasoningStart::kAtTag}),
                  {"yes", "<think>\nNo?\n</think>\n\nyes"}, {"Hm</think>yes", "<think>yes"});
}

struct Markup {
  ToolCallParser parser;
  std::string_view two_calls;  // As the model's makers spell them.

  friend std::ostream& operator<<(std::ostream& out, const Markup& markup) {
    return out << name_of(markup.parser);
  }
};

constexpr Markup kMarkups[] = {
    {ToolCallParser::kHermes,
     "<tool_call>\n{\"name\": \"go\", \"arguments\": {\"to\": \"Oslo\", \"days\": [2]}}\n"
     "</tool_call>\n<tool_call>\n{\"name\": \"wait\", \"arguments\": {}}\n</tool_call>"},
    {ToolCallParser::kDeepSeekV3,
     "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>go\n```json\n"
     "{\"to\": \"Oslo\", \"days\": [2]}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function"
     "<｜tool▁sep｜>wait\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
    {ToolCallParser::kDeepSeekV31,
     "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>go<｜tool▁sep｜>{\"to\": \"Oslo\", \"days\": [2]}"
     "<｜tool▁call▁end｜><｜tool▁call▁begin｜>wait<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
     "<｜tool▁calls▁end｜>"},
    {ToolCallParser::kDeepSeekV32,
     "\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"go\">\n"
     "<｜DSML｜parameter name=\"to\" string=\"true\">Oslo</｜DSML｜parameter>\n"
     "<｜DSML｜parameter name=\"days\" "
     "string=\"false\">[2]</｜DSML｜parameter>\n</｜DSML｜invoke>\n"
     "<｜DSML｜invoke name=\"wait\">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>"},
};

class ForcedCalls : public ::testing::TestWithParam<Markup> {
 protected:
  static std::shared_ptr<Constraint> with(std::string_view fields,
                                          std::string_view place = R"({"type": "string"})") {
    return constraint_of(fmt::format(R"({{{}, "tools": [{{"function": {{"name": "wait"}}}},
      {{"function": {{"name": "go", "parameters": {{"type": "object", "required": ["to"],
        "properties": {{"to": {}, "days": {{"type": "array", "items": {{"$ref": "#/$defs/day"}}}}}},
        "$defs": {{"day": {{"type": "integer", "minimum": 1, "maximum": 7}}}}}}}}}}]}})",
                                     fields, place),
                         {.tool_calls = GetParam().parser});
  }

  // Picks at random among the bytes that the constraint allows.
  static Reply random_reply(Constraint& constraint, uint64_t seed) {
    ReplyDecoder decoder(bytes(), {.format = {.tool_calls = GetParam().parser}});
    std::vector<ReplyDelta> deltas;
    std::vector<Token> output;
    for (uint64_t draw = 0;;) {
      const TokenMask mask = constraint.allowed_after(output);
      Token token = 0;
      do token = static_cast<Token>(random_bits(seed, ++draw) % (kEos + 1));
      while (!has(mask, token));
      if (token == kEos) break;
      output.push_back(token);
      decoder.push(token, deltas);
    }
    decoder.finish(deltas);
    EXPECT_TRUE(decoder.made_tool_calls()) << bytes().decode(output, false);
    Reply reply;
    for (const ReplyDelta& delta : deltas) reply.append(delta);
    return reply;
  }
};

TEST_P(ForcedCalls, AllowTheModelsOwnMarkupAndNothingElse) {
  const std::string_view calls = GetParam().two_calls;
  std::string bad_day(calls);
  bad_day.replace(bad_day.find("[2]"), 3, "[8]");
  expect_language(*with(R"("tool_choice": "required")"), {calls}, {"", "Hello", bad_day});
  EXPECT_FALSE(allows(*with(R"("tool_choice": "required", "parallel_tool_calls": false)"), calls));
  expect_language(*with(R"("regex": "a")"), {calls, "a"}, {"b"});
}

TEST_P(ForcedCalls, AlwaysParseAsTheNamedCall) {
  const auto constraint =
      with(R"("tool_choice": {"function": {"name": "go"}})", R"({"enum": ["Oslo", "\"Å\""]})");
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Reply reply = random_reply(*constraint, mix_bits(seed));
    ASSERT_EQ(reply.tool_calls.size(), 1U);
    EXPECT_EQ(reply.content + reply.tool_calls[0].name, "go");
    const JsonDocument arguments(reply.tool_calls[0].arguments, "the arguments");
    const auto place = arguments.root()["to"].text();
    EXPECT_TRUE(place == "Oslo" || place == "\"Å\"");
    for (const Field& day : arguments.root()["days"].items(100)) EXPECT_TRUE(day.integer(1, 7));
  }
}

INSTANTIATE_TEST_SUITE_P(, ForcedCalls, ::testing::ValuesIn(kMarkups),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace lockstep::test
