#pragma once

#include "api/server_fixture.h"

namespace lockstep::test {

// For the Messages API and the Responses API, which are checked against the chat that they mean.
class AgentsTest : public ServerTest {
 protected:
  static constexpr std::string_view kOutput =
      "Hm.</think>On it.<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>"
      "\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 2}}\n</tool_call>";

  // `base` is a request to `path` that the tests add to.
  AgentsTest(const char* path, std::string_view base) : path_(path), base_(base) {}

  void SetUp() override { start({}, verbatim_model()); }

  // `members` replace those of the base request.
  std::string with(std::string_view members) const {
    Json body = parse(base_);
    body.update(parse(fmt::format("{{{}}}", members)));
    return dump_json(body);
  }

  Json reply_to(std::string_view members, std::string_view output, Finish finish = Finish::kStop) {
    const size_t number = engine_.submitted();
    Client client = post(path_, with(members));
    engine_.say(number, output, finish);
    return parse(body_of(client));
  }

  Request submitted_for(std::string_view members) {
    reply_to(members, "");
    return engine_.request(engine_.submitted() - 1);
  }

  std::string prompt_for(std::string_view members) {
    const std::vector<Token> prompt = submitted_for(members).prompt;
    return {prompt.begin(), prompt.end()};
  }

  std::string prompt_of_chat(std::string_view chat) {
    return parse(body_of(post("/tokenize", chat)))["prompt"];
  }

  // Through the first of the type `last`. Each event must be named after its type.
  static std::vector<Json> events_through(Client& client, std::string_view last) {
    std::vector<Json> events;
    while (events.empty() || client.event_name() != last) {
      events.push_back(parse(client.read_event()));
      EXPECT_EQ(events.back()["type"], client.event_name());
    }
    return events;
  }

  // Ids and times differ between two replies.
  static Json without_ids(Json value) {
    if (value.is_object()) {
      for (const char* key : {"id", "call_id", "created_at"}) value.erase(key);
    }
    if (value.is_structured()) {
      for (Json& part : value) part = without_ids(std::move(part));
    }
    return value;
  }

  const char* path_;
  std::string_view base_;
};

}  // namespace lockstep::test
