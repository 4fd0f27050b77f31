// /v1/messages. tests/e2e/test_agent_apis.py checks its shapes with the anthropic package.
#include "api/agents_fixture.h"

namespace lockstep::test {
namespace {

class MessagesTest : public AgentsTest {
 protected:
  MessagesTest()
      : AgentsTest("/v1/messages", R"({"model": "claude", "max_tokens": 500,
          "messages": [{"role": "user", "content": "hi"}], "thinking": {"type": "adaptive"},
          "tools": [{"name": "add", "input_schema": {"type": "object"}}]})") {}

  // Joins events as clients do.
  static Json message_of(std::vector<Json> events) {
    Json message = events.front()["message"];
    std::string arguments;
    bool is_open = false;
    for (Json& event : events) {
      Json& content = message["content"];
      if (event["type"] == "content_block_start") {
        EXPECT_FALSE(std::exchange(is_open, true));
        content.push_back(event["content_block"]);
      } else if (event["type"] == "content_block_stop") {
        EXPECT_TRUE(std::exchange(is_open, false));
        if (!arguments.empty()) content.back()["input"] = parse(std::exchange(arguments, {}));
      } else if (event["type"] == "message_delta") {
        message.update(event["delta"]);
        message["usage"] = event["usage"];
      } else if (event["type"] == "content_block_delta") {
        arguments += event["delta"].value("partial_json", "");
        for (const char* key : {"text", "thinking", "signature"}) {
          if (!event["delta"].contains(key)) continue;
          content.back()[key].get_ref<std::string&>() += event["delta"][key];
        }
      }
      EXPECT_EQ(event.value("index", content.size() - 1), content.size() - 1);
    }
    EXPECT_FALSE(is_open);
    return message;
  }
};

TEST_F(MessagesTest, ACodingAgentsRequestIsTheChatThatItMeans) {
  const std::string_view members = R"(
    "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1f3a;"},
               {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
               {"type": "text", "text": "Be right."}],
    "metadata": {"user_id": "u"}, "output_config": {"effort": "low"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "tools": [{"name": "add", "description": "Adds.", "input_schema": {"type": "object"},
               "input_examples": [{"a": 1}], "defer_loading": true}],
    "messages": [
      {"role": "user", "content": [{"type": "text", "text": "One,"}, {"type": "text", "text": "two."}]},
      {"role": "system", "content": "Expired.", "clear_at": "next_user_message"},
      {"role": "assistant", "content": [
        {"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "id": "a", "name": "add", "input": {"a": 1}},
        {"type": "tool_use", "id": "b", "name": "add", "input": {}}]},
      {"role": "user", "content": [
        {"type": "tool_result", "tool_use_id": "b", "content": "no a", "is_error": true},
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "1"}]}]},
      {"role": "system", "content": "Hurry.", "output_config": {"effort": "high"}}])";
  const std::string expected = prompt_of_chat(R"({"reasoning_effort": "high",
    "tools": [{"type": "function", "function": {"name": "add",
      "description": "Adds.\nExamples of input: [{\"a\":1}]", "parameters": {"type": "object"}}}],
    "messages": [
      {"role": "system", "content": "Be brief.\nBe right."},
      {"role": "user", "content": "One,\ntwo."},
      {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": [
        {"id": "a", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}},
        {"id": "b", "type": "function", "function": {"name": "add", "arguments": {}}}]},
      {"role": "tool", "tool_call_id": "a", "name": "add", "content": "1"},
      {"role": "tool", "tool_call_id": "b", "name": "add", "content": "Error: no a\nHurry."}]})");
  EXPECT_EQ(prompt_for(members), expected);
  EXPECT_EQ(parse(body_of(post("/v1/messages/count_tokens?beta=true", with(members)))),
            (Json{{"input_tokens", expected.size()}}));
}

TEST_F(MessagesTest, ContinuesAFinalAssistantMessageAndTakesAChatsSampling) {
  const Request request = submitted_for(R"("top_k": 3, "cache_salt": "tenant",
    "messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Ye"}])");
  EXPECT_TRUE(std::string(request.prompt.begin(), request.prompt.end()).ends_with("\"Ye"));
  EXPECT_EQ(request.sampling.top_k, 3);
  EXPECT_EQ(request.cache_salt, "tenant");
}

TEST_F(MessagesTest, ATurnWithNothingToShowIsStillATurn) {
  const auto prompt = [&](std::string_view turns) {
    return prompt_for(
        fmt::format(R"("messages": [{{"role": "user", "content": "hi"}}, {}])", turns));
  };
  const std::string opened = prompt(R"({"role": "assistant", "content": ""})");
  EXPECT_TRUE(holds(opened, "assistant"));
  EXPECT_EQ(prompt(R"({"role": "assistant", "content": []})"), opened);
  EXPECT_EQ(prompt(R"({"role": "assistant", "content": [{"type": "redacted_thinking"}]})"), opened);
  EXPECT_EQ(prompt(R"({"role": "assistant", "content": []}, {"role": "user", "content": []})"),
            prompt(R"({"role": "assistant", "content": ""}, {"role": "user", "content": ""})"));
}

TEST_F(MessagesTest, EventsJoinToTheWholeReplyWhereverTheOutputIsCut) {
  Json whole = reply_to("", kOutput);
  EXPECT_NE(whole["content"][2]["id"], whole["content"][3]["id"]);
  whole = without_ids(whole);
  EXPECT_EQ(whole["stop_reason"], "tool_use");
  EXPECT_EQ(whole["usage"]["output_tokens"], kOutput.size() + 1);
  EXPECT_EQ(whole["usage"]["output_tokens_details"]["thinking_tokens"], 11);
  EXPECT_EQ(whole["content"], parse(R"([
    {"type": "thinking", "thinking": "Hm.", "signature": "lockstep1."},
    {"type": "text", "text": "On it."}, {"type": "tool_use", "name": "add", "input": {"a": 1}},
    {"type": "tool_use", "name": "add", "input": {"a": 2}}])"));

  for (size_t cut = 1; cut < kOutput.size(); cut += 3) {
    const size_t number = engine_.submitted();
    Client client = open_stream(path_, with(R"("stream": true)"));
    engine_.say(number, kOutput.substr(0, cut));
    std::vector<Json> events = events_through(client, "message_start");
    engine_.say(number, kOutput.substr(cut), Finish::kStop);
    for (Json& event : events_through(client, "message_stop")) events.push_back(std::move(event));
    ASSERT_EQ(without_ids(message_of(events)), whole) << "cut at " << cut;
  }
}

TEST_F(MessagesTest, SaysWhyItStopped) {
  EXPECT_EQ(reply_to("", "</think>a")["stop_reason"], "end_turn");
  Json stopped = reply_to(R"("stop_sequences": ["bc"])", "bc</think>abcd");
  EXPECT_EQ(stopped["stop_reason"], "stop_sequence");
  EXPECT_EQ(stopped["stop_sequence"], "bc");
  EXPECT_EQ(stopped["content"][1]["text"], "a");

  const std::string_view unfinished = kOutput.substr(0, kOutput.find("1}"));
  Json cut =
      reply_to(fmt::format(R"("max_tokens": {})", unfinished.size()), unfinished, Finish::kLength);
  EXPECT_EQ(cut["stop_reason"], "max_tokens");
  EXPECT_EQ(cut["content"][2]["input"], Json::object());

  engine_.cache_tokens = std::ssize(prompt_for("")) + 2;
  EXPECT_EQ(submitted_for("").max_tokens, 2);
  EXPECT_EQ(reply_to("", "ab", Finish::kLength)["stop_reason"], "model_context_window_exceeded");
}

TEST_F(MessagesTest, InputTokensLeaveOutTheCachedOnes) {
  Client client = post(path_, with(""));
  engine_.send(0, {.tokens = {{kEos}}, .finish = Finish::kStop, .cached_tokens = 16});
  Json usage = parse(body_of(client))["usage"];
  EXPECT_EQ(usage["cache_read_input_tokens"], 16);
  EXPECT_EQ(usage["input_tokens"], engine_.request(0).prompt.size() - 16);
}

TEST_F(MessagesTest, ToolChoiceAndFormatBindTheModel) {
  const auto allowed = [&](std::string_view members, std::string_view answer) {
    return allows(*submitted_for(members).constraint, fmt::format("</think>{}", answer));
  };
  const std::string_view calls = kOutput.substr(kOutput.find("<tool_call>"));
  const std::string_view tool = R"("tools": [{"name": "add",
    "input_schema": {"properties": {"a": {"type": "integer"}}}}], )";
  const std::string any = fmt::format(R"({}"tool_choice": {{"type": "any"}})", tool);
  EXPECT_TRUE(allowed(any, calls));
  EXPECT_FALSE(allowed(any, "No."));
  const std::string named =
      fmt::format(R"({}"tool_choice": {{"type": "tool", "name": "add"}})", tool);
  EXPECT_TRUE(allowed(named, calls.substr(0, calls.rfind("\n<tool_call>"))));
  EXPECT_FALSE(allowed(named, calls));
  const std::string_view format =
      R"("output_config": {"format": {"type": "json_schema", "schema": {"enum": [7]}}})";
  EXPECT_TRUE(allowed(format, "7"));
  EXPECT_FALSE(allowed(format, "8"));

  const std::string_view single =
      R"("tool_choice": {"type": "auto", "disable_parallel_tool_use": true})";
  EXPECT_EQ(reply_to(single, kOutput)["content"].size(), 3U);
  EXPECT_FALSE(holds(prompt_for(R"("tool_choice": {"type": "none"})"), "add"));
}

TEST_F(MessagesTest, ThinkingThatIsOmittedComesBackThroughItsSignature) {
  Json block = reply_to(R"("thinking": {"type": "adaptive", "display": "omitted"})",
                        "Sécret.</think>a")["content"][0];
  EXPECT_EQ(block["thinking"], "");
  EXPECT_TRUE(holds(prompt_for(fmt::format(R"("messages": [{{"role": "assistant", "content": [{}]}},
                                               {{"role": "user", "content": "hi"}}])",
                                           dump_json(block))),
                    R"("reasoning_content": "Sécret.")"));
}

TEST_F(MessagesTest, ThinkingIsClosedAtItsBudgetButNotInsideACharacter) {
  Client client = post(path_, with(R"("thinking": {"type": "enabled", "budget_tokens": 3},
    "output_config": {"format": {"type": "json_schema", "schema": {"enum": [7]}}})"));
  mask_after(*engine_.request(0).constraint, std::vector<Token>(20, 'a'));
  engine_.say(0, "abécdef");
  engine_.wait_for_cancel(0);
  const Request resumed = engine_.request(1);
  const std::vector<Token>& earlier = resumed.earlier_output;
  EXPECT_EQ(std::string(earlier.begin(), earlier.end()), "abéc</think>");
  EXPECT_EQ(resumed.prompt, engine_.request(0).prompt);
  const TokenMask mask = mask_after(*resumed.constraint, earlier);
  EXPECT_TRUE(has(mask, '7'));
  EXPECT_FALSE(has(mask, 'd'));
  engine_.say(1, "7", Finish::kStop);
  Json reply = parse(body_of(client));
  EXPECT_EQ(reply["content"][0]["thinking"], "abéc");
  EXPECT_EQ(reply["content"][1]["text"], "7");

  // Thinking that has ended by itself is left alone.
  reply_to(R"("thinking": {"type": "enabled", "budget_tokens": 9})", "a</think>bcdefgh");
  EXPECT_EQ(engine_.submitted(), 3U);
}

TEST_F(MessagesTest, AFailureEndsAStreamWithAnErrorEvent) {
  Client client = open_stream(path_, with(R"("stream": true)"));
  engine_.say(0, "a");
  events_through(client, "content_block_delta");
  engine_.send(0, {.finish = Finish::kFailed, .error = "no luck"});
  EXPECT_EQ(Json(events_through(client, "error")), parse(R"([
    {"type": "error", "error": {"message": "no luck", "type": "overloaded_error"}}])"));
}

TEST_F(MessagesTest, BadInputNamesTheClientsField) {
  const auto in = [](const char* role, const char* block) {
    return fmt::format(R"("messages": [{{"role": "{}", "content": [{}]}}])", role, block);
  };
  const std::pair<std::string, const char*> cases[] = {
      {R"("max_tokens": null)", "max_tokens is"},
      {R"("messages": [])", "messages is"},
      {R"("messages": [null])", "messages[0] is"},
      {R"("messages": [{"role": "tool", "content": "a"}])", "messages[0].role is"},
      {R"("messages": [{"role": "user"}])", "messages[0].content is"},
      {in("user", R"({"type": "image"})"), "messages[0].content[0].type is"},
      {in("user", R"({"type": "tool_result", "tool_use_id": "x"})"),
       "messages[0].content[0].tool_use_id is"},
      {in("assistant", R"({"type": "tool_use", "id": "a", "name": "f", "input": "{}"})"),
       "messages[0].content[0].input is"},
      {in("assistant", R"({"type": "tool_use", "id": "a", "name": "f", "input": {}})"),
       "messages, as a chat:"},
      {in("assistant", R"({"type": "thinking", "thinking": "", "signature": "lockstep1.6"})"),
       "messages[0].content[0].signature is"},
      {R"("system": 1)", "system is"},
      {R"("tools": [{"type": "web_search_20250305", "name": "web_search"}])", "tools[0].type is"},
      {R"("tools": [{"name": "f"}])", "tools[0].input_schema is"},
      {R"("tools": [{"name": "f", "strict": true, "input_schema": {"type": "thing"}}])",
       "tools: tools[0].input_schema"},
      {R"("tool_choice": {"type": "tool", "name": "other"})", "tool_choice.name is"},
      {R"("stop_sequences": [1])", "stop_sequences[0] is"},
      {R"("stop_sequences": ["a"], "stop": "b")", "stop is"},
      {R"("output_config": {"format": {"type": "json_schema"}})", "output_config.format.schema is"},
      {R"("thinking": {"type": "enabled", "budget_tokens": 0})", "thinking.budget_tokens is"},
      {R"("context_management": {"edits": [{"type": "compact_20260112"}]})",
       "context_management.edits[0] is"},
      {R"("mcp_servers": [{"url": "u"}])", "mcp_servers is"},
      {R"("top_p": 2)", "top_p is"},
      {R"("n": 2)", "n is"},
      {R"("lora_path": "l")", "lora_path is"},
  };
  for (const auto& [members, start] : cases) {
    Json reply = parse(body_of(post(path_, with(members)), 400));
    EXPECT_EQ(reply["type"], "error");
    EXPECT_EQ(reply["error"]["type"], "invalid_request_error");
    EXPECT_TRUE(reply["error"].value("message", "").starts_with(start)) << reply;
  }
  EXPECT_EQ(engine_.submitted(), 0U);
}

TEST_F(ServerTest, TakesEitherKeyHeaderAndRefusesInEachApisShape) {
  start({.api_key = "key", .max_body_bytes = 100});
  const auto answer = [&](const char* path, const char* header, int length, int status) {
    Client client = connect();
    client.write(fmt::format("POST {} HTTP/1.1\r\n{}\r\nContent-Length: {}\r\n\r\n{{}}", path,
                             header, length));
    return parse(body_of(client, status));
  };
  Json wrong = answer("/v1/messages?beta=true", "x-api-key: other", 2, 401);
  EXPECT_EQ(wrong["type"], "error");
  EXPECT_EQ(wrong["error"]["type"], "authentication_error");
  answer("/v1/messages", "x-api-key: key", 2, 400);
  answer("/v1/messages", "Authorization: Bearer key\r\nx-api-key: other", 2, 400);
  EXPECT_EQ(answer("/v1/messages", "x-api-key: key", 101, 413)["type"], "error");
  Json large = answer("/v1/responses", "Authorization: Bearer key", 101, 413);
  EXPECT_EQ(large.size(), 1U);
  EXPECT_EQ(large["error"].at("code"), nullptr);
}

}  // namespace
}  // namespace lockstep::test
