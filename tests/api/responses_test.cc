// /v1/responses. tests/e2e/test_agent_apis.py checks its shapes with the openai package.
#include <ctime>

#include "api/agents_fixture.h"

namespace lockstep::test {
namespace {

class ResponsesTest : public AgentsTest {
 protected:
  static constexpr std::string_view kPatchTool = R"("tools": [{"type": "namespace", "name": "files",
    "tools": [{"type": "custom", "name": "patch"}]}])";
  static constexpr std::string_view kPatchCall =
      R"(</think><tool_call>{"name": "files__patch", "arguments": {"input": "a\n\"b\""}}</tool_call>)";

  ResponsesTest()
      : AgentsTest("/v1/responses", R"({"model": "gpt", "input": "hi",
          "reasoning": {"effort": "low"}, "tools": [{"type": "function", "name": "add"}]})") {}

  static std::string tools_with_grammar(std::string_view definition, const char* syntax = "lark") {
    const Json format = {{"type", "grammar"}, {"syntax", syntax}, {"definition", definition}};
    return fmt::format(R"("tools": [{{"type": "custom", "name": "f", "format": {}}}])",
                       dump_json(format));
  }

  bool allows_input(std::string_view tools, std::string_view input) {
    return allows(*submitted_for(tools).constraint,
                  fmt::format("</think><tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"input\": "
                              "{}}}}}\n</tool_call>",
                              dump_json(Json(input))));
  }

  // Checks that each item's deltas join to its text, and returns the items as they were finished.
  static Json items_of(std::vector<Json> events) {
    Json items = Json::array();
    Json open;
    std::string text;
    for (size_t i = 0; i < events.size(); ++i) {
      Json& event = events[i];
      EXPECT_EQ(event["sequence_number"], i);
      EXPECT_EQ(event.value("output_index", items.size()), items.size());
      if (event.contains("item_id")) {
        EXPECT_EQ(event["item_id"], open["id"]);
      }
      text += event.value("delta", "");
      if (event["type"] == "response.output_item.added") open = event["item"];
      if (event["type"] != "response.output_item.done") continue;
      Json item = items.emplace_back(event["item"]);
      EXPECT_EQ(item["id"], open["id"]);
      EXPECT_EQ(std::exchange(text, {}), item.contains("content")
                                             ? item["content"][0].value("text", "")
                                             : item.value("arguments", item.value("input", "")));
    }
    return items;
  }
};

TEST_F(ResponsesTest, ACodingAgentsRequestIsTheChatThatItMeans) {
  const std::string_view members = R"(
    "instructions": "Be brief.", "store": false, "prompt_cache_key": "k", "tool_choice": "auto",
    "include": ["reasoning.encrypted_content"], "reasoning": {"effort": "high", "summary": "auto"},
    "tools": [{"type": "function", "name": "add", "description": "Old."},
              {"type": "namespace", "name": "files", "description": "Files.", "tools": [
                {"type": "custom", "name": "patch", "description": "Edits.", "strict": false,
                 "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}}]}],
    "input": [
      {"type": "additional_tools", "role": "developer", "tools": [
        {"type": "function", "name": "add", "strict": false, "parameters": {"type": "object"}}]},
      {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be right."}]},
      {"role": "user", "content": "One,"},
      {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "two."}]},
      {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
      {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
      {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{\"a\": "},
      {"type": "custom_tool_call", "call_id": "b", "namespace": "files", "name": "patch", "input": "p"},
      {"type": "custom_tool_call_output", "call_id": "b", "output": "done"},
      {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "1"}]}])";
  const std::string expected = prompt_of_chat(R"({"reasoning_effort": "high",
    "tools": [
      {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}, "strict": false}},
      {"type": "function", "function": {"name": "files__patch",
        "description": "Files.\nEdits.\nIts input must follow this Lark grammar:\nstart: /.+/",
        "parameters": {"type": "object", "properties": {"input": {"type": "string"}},
                       "required": ["input"]}, "strict": false}}],
    "messages": [
      {"role": "system", "content": "Be brief.\nBe right."},
      {"role": "user", "content": "One,\ntwo."},
      {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": [
        {"id": "a", "type": "function",
         "function": {"name": "add", "arguments": {"invalid_json": "{\"a\": "}}},
        {"id": "b", "type": "function",
         "function": {"name": "files__patch", "arguments": {"input": "p"}}}]},
      {"role": "tool", "tool_call_id": "a", "name": "add", "content": "1"},
      {"role": "tool", "tool_call_id": "b", "name": "files__patch", "content": "done"}]})");
  EXPECT_EQ(prompt_for(members), expected);
  EXPECT_EQ(parse(body_of(post("/v1/responses/input_tokens", with(members))))["input_tokens"],
            expected.size());
}

TEST_F(ResponsesTest, EventsJoinToTheWholeReplyWhereverTheOutputIsCut) {
  Json whole = reply_to("", kOutput);
  EXPECT_NE(whole["output"][2]["call_id"], whole["output"][3]["call_id"]);
  whole = without_ids(whole);
  EXPECT_EQ(whole["status"], "completed");
  EXPECT_EQ(whole["usage"]["output_tokens_details"]["reasoning_tokens"], 11);
  EXPECT_EQ(whole["output"], parse(R"([
    {"type": "reasoning", "status": "completed",
     "content": [{"type": "reasoning_text", "text": "Hm."}], "summary": []},
    {"type": "message", "status": "completed",
     "content": [{"type": "output_text", "text": "On it.", "annotations": []}], "role": "assistant"},
    {"type": "function_call", "status": "completed", "name": "add", "arguments": "{\"a\": 1}"},
    {"type": "function_call", "status": "completed", "name": "add", "arguments": "{\"a\": 2}"}])"));

  for (size_t cut = 1; cut < kOutput.size(); cut += 3) {
    const size_t number = engine_.submitted();
    Client client = open_stream(path_, with(R"("stream": true)"));
    engine_.say(number, kOutput.substr(0, cut));
    std::vector<Json> events = events_through(client, "response.created");
    engine_.say(number, kOutput.substr(cut), Finish::kStop);
    for (Json& event : events_through(client, "response.completed")) events.push_back(event);
    EXPECT_EQ(items_of(events), events.back()["response"]["output"]);
    ASSERT_EQ(without_ids(events.back()["response"]), whole) << "cut at " << cut;
  }
  EXPECT_EQ(reply_to(R"("parallel_tool_calls": false)", kOutput)["output"].size(), 3U);
}

TEST_F(ResponsesTest, ACustomToolsCallHasItsOwnNameAndPlainInput) {
  Client client = open_stream(path_, with(fmt::format(R"({}, "stream": true)", kPatchTool)));
  engine_.say(0, kPatchCall, Finish::kStop);
  EXPECT_EQ(without_ids(items_of(events_through(client, "response.completed"))), parse(R"([
    {"type": "custom_tool_call", "status": "completed", "name": "patch", "namespace": "files",
     "input": "a\n\"b\""}])"));
}

TEST_F(ResponsesTest, FormatsAndRegularExpressionsBindTheModel) {
  const auto allowed = [&](std::string_view members, std::string_view answer) {
    return allows(*submitted_for(members).constraint, fmt::format("</think>{}", answer));
  };
  const std::string_view format =
      R"("text": {"format": {"type": "json_schema", "name": "n", "schema": {"enum": [7]}}})";
  EXPECT_TRUE(allowed(format, "7"));
  EXPECT_FALSE(allowed(format, "8"));
  const std::string_view tool = R"("tool_choice": {"type": "custom", "name": "pick"},
    "tools": [{"type": "custom", "name": "pick",
               "format": {"type": "grammar", "syntax": "regex", "definition": "a|b"}}])";
  const auto call = [](const char* input) {
    return fmt::format(
        "<tool_call>\n{{\"name\": \"pick\", \"arguments\": {{\"input\": \"{}\"}}}}\n</tool_call>",
        input);
  };
  EXPECT_TRUE(allowed(tool, call("b")));
  EXPECT_FALSE(allowed(tool, call("ab")));
  EXPECT_FALSE(allowed(tool, "b"));
}

TEST_F(ResponsesTest, ALarkGrammarOfPatchesBindsTheModel) {
  const std::string tools = tools_with_grammar(R"lark(
    start: "*** Begin Patch" LF file+ "*** End Patch" LF?
    file: added | "*** Delete File: " path LF | updated
    added: "*** Add File: " path LF new_line+
    updated: "*** Update File: " path LF ("*** Move to: " path LF)? (place | edit)*

    path: /(.+)/
    new_line: "+" /(.*)/ LF -> line
    place: ("@@" | "@@ " /(.+)/) LF
    edit: ("+" | "-" | " ") /(.*)/ LF

    %import common.LF
  )lark");
  const auto takes = [&](const char* files) {
    return allows_input(tools, fmt::format("*** Begin Patch\n{}*** End Patch", files));
  };
  EXPECT_TRUE(takes("*** Add File: a\n+\n+\t\"é\"\\\r\n*** Delete File: b\n"));
  EXPECT_TRUE(takes("*** Update File: a\n@@ f()\n-b\n+c\n"));
  EXPECT_FALSE(takes(""));
  EXPECT_FALSE(takes("*** Add File: a\nb\n"));
  EXPECT_FALSE(allows_input(tools, "--- a\n+++ b\n"));
  EXPECT_TRUE(allows(*submitted_for(tools).constraint, "</think>No call."));
}

TEST_F(ResponsesTest, EachPartOfLarkMeansWhatItDoesThere) {
  const std::array<const char*, 3> cases[] = {
      // A grammar, one of its strings, and another.
      {R"(start: "a.b" "\x41\"\n")", "a.bA\"\n", "axbA\"\n"},
      {R"(start: "ab"~2 "c" ~ 1..2 "d"{2})", "ababccdd", "abbccdd"},
      {R"(start: ["a" | "b"] "c")", "c", "abc"},
      {R"(start: ("a".."c" | "-")+)", "b-", "d"},
      {"?start: x \"c\" // Note.\r\n\n  | \"d\"\n!x.2: \"a\" | \"b\"", "ac", "a"},
      {R"(start: /a|[.(]\/\./ "z")", "(/.z", "a"},
      {"%import common (INT, WS)\n%import common.WORD -> W\nstart: INT WS W", "12 ab", "ab 12"}};
  for (const auto& [grammar, good, bad] : cases) {
    const std::string tools = tools_with_grammar(grammar);
    EXPECT_TRUE(allows_input(tools, good)) << grammar;
    EXPECT_FALSE(allows_input(tools, bad)) << grammar;
  }
}

TEST_F(ResponsesTest, AGrammarThatCannotBindTheModelIsRefused) {
  const auto chain = [](int length, int width) {
    std::string grammar = fmt::format("start: r0\nr{}: \"a\"", length);
    for (int i = 0; i < length; ++i) {
      grammar += fmt::format("\nr{}:", i);
      for (int j = 0; j < width; ++j) grammar += fmt::format(" r{}", i + 1);
    }
    return tools_with_grammar(grammar);
  };
  const std::pair<std::string, const char*> cases[] = {
      {tools_with_grammar(R"(start: "<" start? ">")"), "recursive"},
      {tools_with_grammar("start: \"a\"\n%ignore \" \""), "directive"},
      {tools_with_grammar(R"(start: "a"i)"), "flags"},
      {tools_with_grammar(R"(start: ("a"])"), "malformed"},
      {tools_with_grammar(R"(start: "a)"), "ends too early"},
      {tools_with_grammar("start: b"), "b is not defined"},
      {tools_with_grammar("a)|(b", "regex"), "parenthesis"},
      {tools_with_grammar(std::string(300'000, 'a'), "regex"), "bytes of patterns"},
      {chain(40, 2), "written out"},
      {chain(100, 1), "too deeply"}};
  for (const auto& [members, reason] : cases) {
    Json error = parse(body_of(post(path_, with(members)), 400))["error"];
    EXPECT_EQ(error["param"], "tools[0].format.definition");
    EXPECT_TRUE(holds(error.value("message", ""), reason)) << error;
  }
}

TEST_F(ResponsesTest, ReasoningComesBackThroughItsEncryptedContent) {
  Json item =
      reply_to(R"("include": ["reasoning.encrypted_content"])", "Hm.</think>a")["output"][0];
  item.erase("content");
  EXPECT_TRUE(holds(prompt_for(fmt::format(R"("input": [{}, {{"role": "user", "content": "hi"}}])",
                                           dump_json(item))),
                    R"("reasoning_content": "Hm.")"));
}

TEST_F(ResponsesTest, AReplyThatIsCutShortIsIncomplete) {
  Client client = open_stream(path_, with(R"("stream": true, "max_output_tokens": 99)"));
  EXPECT_EQ(engine_.request(0).max_tokens, 99);
  engine_.send(0, {.cached_tokens = 16});
  engine_.say(0, kOutput.substr(0, kOutput.find("1}")), Finish::kLength);
  Json response = events_through(client, "response.incomplete").back()["response"];
  EXPECT_EQ(response["incomplete_details"]["reason"], "max_output_tokens");
  EXPECT_EQ(response["output"][1]["status"], "completed");
  EXPECT_EQ(response["output"][2]["status"], "incomplete");
  EXPECT_EQ(response["usage"]["input_tokens"], engine_.request(0).prompt.size());
  EXPECT_EQ(response["usage"]["input_tokens_details"]["cached_tokens"], 16);
}

TEST_F(ResponsesTest, AFailureOrAnAbortFinishesNoItem) {
  Client failing = open_stream(path_, with(R"("stream": true)"));
  engine_.send(0, {.finish = Finish::kFailed, .error = "no luck"});
  std::vector<Json> events = events_through(failing, "response.failed");
  EXPECT_EQ(events.front()["type"], "response.created");
  EXPECT_EQ(events.back()["response"]["error"]["message"], "no luck");

  Client aborted = open_stream(path_, with(R"("stream": true)"));
  engine_.say(1, "a");
  const Json id =
      events_through(aborted, "response.reasoning_text.delta").front()["response"]["id"];
  body_of(post("/abort_request", dump_json({{"rid", id}})));
  EXPECT_EQ(events_through(aborted, "response.failed").size(), 1U);
}

TEST_F(ResponsesTest, RepeatsTheRequestsFieldsSafelyAndWithinALimit) {
  Client client = post(path_, with(R"("instructions": "a\u2028b")"));
  engine_.say(0, "", Finish::kStop);
  EXPECT_TRUE(holds(body_of(client), R"("instructions":"a\u2028b")"));
  client.post(path_, R"({"input": "hi", "metadata": {"a": ")" + std::string(1 << 20, 'a') + "\"}}");
  engine_.say(1, "", Finish::kStop);
  EXPECT_EQ(parse(body_of(client))["metadata"], Json::object());
}

// Reading the callers anew for each tool would take over ten seconds.
TEST_F(ResponsesTest, ANamespaceIsReadOnceForAllItsTools) {
  Json space = {{"type", "namespace"}, {"name", "n"}};
  space["allowed_callers"] = Json::array_t(30'000, "code");
  space["allowed_callers"].push_back("direct");
  space["tools"] = Json::array_t(1000, Json{{"type", "function"}, {"name", "f"}});
  const std::string tools = fmt::format(R"("tools": [{0}, {0}, {0}, {0}])", dump_json(space));
  const std::clock_t start = std::clock();
  EXPECT_TRUE(holds(prompt_for(tools), "n__f"));
  EXPECT_LT(std::clock() - start, 8 * CLOCKS_PER_SEC);
}

TEST_F(ResponsesTest, BadInputNamesTheClientsField) {
  engine_.cache_tokens = 1000;
  const std::string long_text(100'000, 'a');
  const std::pair<std::string, const char*> cases[] = {
      {R"("input": null)", "input"},
      {R"("input": [])", "input"},
      {fmt::format(R"("instructions": "{}")", long_text.substr(0, 1000)), "input"},
      {fmt::format(R"("instructions": "a", "input": [{{"role": "user", "content": "{}"}}])",
                   long_text),
       "input[0].content"},
      {R"("input": [{"role": "tool", "content": "a"}])", "input[0].role"},
      {R"("input": [{"role": "user", "content": [{"type": "input_image"}]}])",
       "input[0].content[0].type"},
      {R"("input": [{"type": "item_reference", "id": "a"}])", "input[0].type"},
      {R"("input": [{"type": "function_call", "call_id": "a", "name": "f"}])",
       "input[0].arguments"},
      {R"("input": [{"type": "function_call_output", "call_id": "a", "output": ""}])",
       "input[0].call_id"},
      {R"("instructions": [])", "instructions"},
      {R"("messages": [{"role": "user", "content": "a"}])", "messages"},
      {R"("previous_response_id": "resp_1")", "previous_response_id"},
      {R"("background": true)", "background"},
      {R"("include": ["message.output_text.logprobs"])", "include[0]"},
      {R"("tools": [{"type": "web_search"}])", "tools[0].type"},
      {R"("tools": [{"type": "function", "function": {"name": "f"}}])", "tools[0].name"},
      {R"("tools": [{"type": "namespace", "name": "n", "tools": [
           {"type": "function", "name": "f", "parameters": 1}]}])",
       "tools[0].tools[0].parameters"},
      {R"("tool_choice": {"type": "function", "name": "other"})", "tool_choice.name"},
      {R"("tool_choice": {"type": "allowed_tools"})", "tool_choice.type"},
      {R"("text": {"format": {"type": "yaml"}})", "text.format.type"},
      {R"("text": {"verbosity": "low"})", "text.verbosity"},
      {R"("reasoning": {"effort": 1})", "reasoning.effort"},
      {R"("max_output_tokens": -1)", "max_output_tokens"},
  };
  for (const auto& [members, param] : cases) {
    Json error = parse(body_of(post(path_, with(members)), 400))["error"];
    EXPECT_EQ(error["param"], param) << error;
    EXPECT_TRUE(error.value("message", "").starts_with(param)) << error;
  }
  EXPECT_EQ(engine_.submitted(), 0U);
}

}  // namespace
}  // namespace lockstep::test
