// Request fields that change results or isolation are honoured or refused, and oversized input is
// refused before the work.
#include <set>

#include "api/server_fixture.h"

namespace lockstep::test {
namespace {

std::string chat_with(std::string_view fields) {
  return fmt::format(R"({{"messages": [{{"role": "user", "content": "hi"}}], {}}})", fields);
}

std::string times(std::string_view text, size_t count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST_F(ServerTest, NoTwoPairsOfSaltAndExtraKeyShareACache) {
  start();
  const Client batch = post("/generate", R"({"text": ["p", "p", "p", "p", "p", "p"],
    "cache_salt": [null, "ab", null, "a", "b", "a"], "extra_key": [null, null, "ab", "b", "a", "b"]})");
  std::set<std::string> salts;
  for (size_t i = 0; i < 5; ++i) salts.insert(engine_.request(i).cache_salt);
  EXPECT_EQ(salts.size(), 5U);
  EXPECT_EQ(engine_.request(5).cache_salt, engine_.request(3).cache_salt);

  const Client chat = post(kChat, chat_with(R"("extra_key": "ab")"));
  EXPECT_EQ(engine_.request(6).cache_salt, engine_.request(2).cache_salt);
  const Client both = post(
      "/generate", R"({"text": "p", "extra_key": "ab", "sampling_params": {"cache_salt": "c"}})");
  EXPECT_FALSE(salts.contains(engine_.request(7).cache_salt));
  Client few = post(kCompletions, R"({"prompt": ["p", "q"], "extra_key": ["a"]})");
  EXPECT_EQ(parse(body_of(few, 400))["param"], "extra_key[1]");
}

TEST_F(ServerTest, RefusesWhatWouldChangeTheResultElsewhere) {
  start();
  const Json refused = parse(R"({"thinking_token_budget": 0, "max_thinking_tokens": 9,
    "custom_params": {"a": 1}, "vllm_xargs": {"a": 1}, "repetition_detection": {"min_count": 2},
    "watermark": {"key": "k"}, "logprob_token_ids": [0], "prompt_logprobs": 0, "task": "title",
    "web_search_options": {}, "modalities": ["text", "audio"], "verbosity": "low",
    "return_routed_experts": true, "model": "bytes:adapter", "thinking": {"budget_tokens": 9}})");
  for (const auto& [name, value] : refused.items()) {
    const Json error = parse(
        body_of(post(kChat, chat_with(fmt::format(R"("{}": {})", name, dump_json(value)))), 400));
    EXPECT_TRUE(error["param"].get<std::string>().starts_with(name)) << error;
  }
  body_of(post("/generate", R"({"text": "a", "require_reasoning": true})"), 400);
  body_of(post("/tokenize", chat_with(R"("chat_template": "x")")), 400);
  open_stream(kChat,
              chat_with(R"("stream": true, "thinking_token_budget": -1, "verbosity": "medium",
    "modalities": ["text"], "watermarking": false, "user": "u", "store": true, "session_id": "s")"));
}

TEST_F(ServerTest, HonoursOtherSpellingsOfLimitsThinkingAndThePrompt) {
  start();
  const Client generate =
      post("/generate", R"({"text": "a", "sampling_params": {"max_tokens": 7}})");
  EXPECT_EQ(engine_.request(0).max_tokens, 7);
  const Client ids = post(kChat, chat_with(R"("input_ids": [4, 5])"));
  EXPECT_EQ(engine_.request(1).prompt, (std::vector<Token>{4, 5}));

  for (const auto& [fields, prompt] : {std::pair{R"("reasoning": {"effort": "low"})", "hi<think>"},
                                       {R"("reasoning": {"enabled": true})", "hi<think>"},
                                       {R"("documents": [{"text": "d"}])", "(d)hi"}}) {
    EXPECT_EQ(parse(body_of(post("/tokenize", chat_with(fields))))["prompt"], prompt);
  }
}

TEST_F(ServerTest, AChatsStopStringsApplyToItsAnswer) {
  start();
  const struct {
    const char* field;
    const char* content;
    Json reasoning;
  } cases[] = {{R"("n": 1)", "Yes", "Hm. So."},
               {R"("separate_reasoning": false)", "Hm. So.</think>Yes", nullptr},
               {R"("include_reasoning": false)", "Yes", nullptr}};
  for (const auto& [field, content, reasoning] : cases) {
    const size_t number = engine_.submitted();
    Client client =
        post(kChat, chat_with(fmt::format(R"("stop": ".", "enable_thinking": true, {})", field)));
    engine_.say(number, "Hm. So.</think>Yes. No.");
    const Json message = parse(body_of(client))["choices"][0]["message"];
    EXPECT_EQ(message["content"], content);
    EXPECT_EQ(message["reasoning_content"], reasoning);
  }
}

TEST_F(ServerTest, RetrievesAModelByAnyOfItsNames) {
  ServedModel model = byte_model();
  model.aliases = {"org/name", "/models/a b"};
  start({}, model);
  for (const auto& [path, name] : {std::pair{"bytes", "bytes"},
                                   {"org/name", "org/name"},
                                   {"org%2Fname", "org/name"},
                                   {"/models/a%20b", "/models/a b"}}) {
    EXPECT_EQ(parse(body_of(get(fmt::format("/v1/models/{}", path))))["id"], name);
  }
  for (const char* path : {"/v1/models/org", "/v1/models/%", "/v1/models/%f"})
    body_of(get(path), 404);
}

TEST_F(ServerTest, RefusesTextThatCannotFitAfterReadingOnlyItsStart) {
  engine_.cache_tokens = 1000;
  start();
  const std::string text(1 << 20, 'x');
  for (const auto& [path, body] :
       {std::pair{kCompletions, R"({{"prompt": "{}"}})"},
        {"/generate", R"({{"text": ["a", "{}"]}})"},
        {kChat, R"({{"messages": [{{"role": "user", "content": "{}"}}]}})"},
        {kChat, R"({{"messages": [{{"role": "system", "content": "{}"}}]}})"}}) {
    const std::string error = body_of(post(path, fmt::format(fmt::runtime(body), text)), 400);
    EXPECT_TRUE(holds(error, "too long: the first 65536 of its 1048576 bytes")) << error;
  }
}

TEST_F(ServerTest, TruncatesSuchTextInsteadIfTheServerIsToldTo) {
  engine_.cache_tokens = 1000;
  ServedModel model = byte_model();
  model.requests.auto_truncate = true;
  start({}, model);
  const Client client =
      post(kCompletions, fmt::format(R"({{"prompt": "{}"}})", std::string(3 << 20, 'x')));
  EXPECT_EQ(engine_.request(0).prompt, std::vector<Token>(999, 'x'));
}

TEST_F(ServerTest, RefusesJsonThatWouldSwellOnceParsed) {
  start();
  const std::string objects = times("{},", 1'100'000);
  for (const char* path : {kChat, kCompletions, "/generate", "/tokenize", "/abort_request"}) {
    EXPECT_TRUE(holds(body_of(post(path, R"({"x": [)" + objects), 400), "too many JSON values"));
  }
  // Brackets and escaped quotes inside a string are no values.
  body_of(post("/tokenize", R"({"prompt": "a", "x": "\")" + objects.substr(0, 900'000) + R"("})"));

  std::string fields = R"("prompt": "a")";
  for (int i = 0; i < 1024; ++i) fields += fmt::format(R"(, "{}": 0)", i);
  EXPECT_TRUE(holds(body_of(post(kCompletions, "{" + fields + "}"), 400), "1025 fields"));
}

}  // namespace
}  // namespace lockstep::test
