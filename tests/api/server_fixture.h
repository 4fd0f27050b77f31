#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "api/harness.h"
#include "api/server.h"
#include "base/json.h"

namespace lockstep::test {

inline constexpr const char* kChat = "/v1/chat/completions";
inline constexpr const char* kCompletions = "/v1/completions";
inline constexpr const char* kStreamed = R"({"prompt": "hi", "stream": true, "max_tokens": null})";

inline Json parse(std::string_view text) {
  return parse_json(text, "the reply");
}

inline bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

inline std::vector<Json> read_events(Client& client) {
  std::vector<Json> events;
  for (std::string event; (event = client.read_event()) != "[DONE]";) {
    events.push_back(parse(event));
  }
  return events;
}

class ServerTest : public ::testing::Test {
 protected:
  void start(ServerOptions options = {}, ServedModel model = byte_model()) {
    server_.start(engine_, std::move(model), std::move(options));
  }

  Client connect() { return Client(server_.port()); }

  Client post(std::string_view path, std::string_view body) {
    Client client = connect();
    client.post(path, body);
    return client;
  }

  Client open_stream(std::string_view path = kCompletions, std::string_view body = kStreamed) {
    Client client = post(path, body);
    EXPECT_EQ(client.read_status(), 200);
    return client;
  }

  Client get(std::string_view path) {
    Client client = connect();
    client.write(fmt::format("GET {} HTTP/1.1\r\n\r\n", path));
    return client;
  }

  static std::string body_of(Client& client, int status = 200) {
    EXPECT_EQ(client.read_status(), status);
    return client.read_body();
  }

  static std::string body_of(Client&& client, int status = 200) { return body_of(client, status); }

  ScriptedEngine engine_;
  Server server_;
};

}  // namespace lockstep::test
