// The server as a speaker of HTTP: listening, limits, and clients that misbehave.
#include <sys/resource.h>

#include "api/http_server.h"
#include "api/routes.h"
#include "api/server_fixture.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

TEST(Listening, NamesAPortThatIsTaken) {
  const Server first;
  EXPECT_EQ(first.url(), fmt::format("http://127.0.0.1:{}", first.port()));
  EXPECT_TRUE(fails_with([&] { Server("127.0.0.1", first.port()); }, {first.url(), "--port"}));
  EXPECT_TRUE(fails_with([] { Server("127.0.0.1", 70000); }, {"70000", "65535"}));
}

TEST(Listening, TakesAnIpv6Address) {
  if (!holds(read_file("/proc/net/if_inet6"), std::string(31, '0') + "1")) {
    GTEST_SKIP() << "this machine has no IPv6 loopback";
  }
  const Server server("[::1]");
  EXPECT_EQ(server.url(), fmt::format("http://[::1]:{}", server.port()));
}

TEST_F(ServerTest, StoppingFailsOpenRequestsAndClosesIdleConnections) {
  start();
  Client idle = get("/health");
  body_of(idle);
  Client stream = open_stream();
  Client whole = post(kCompletions, R"({"prompt": "hi"})");
  engine_.request(1);
  server_.stop();
  EXPECT_EQ(read_events(stream).at(0)["error"]["message"], "the server is shutting down");
  EXPECT_TRUE(holds(body_of(whole, 503), "shutting down"));
  EXPECT_EQ(idle.read_until_closed(), "");
  engine_.wait_for_cancel(0);
  engine_.wait_for_cancel(1);
}

TEST_F(ServerTest, AClientThatStopsReadingHoldsUpNobodyAndIsDropped) {
  start({.client_timeout = Milliseconds(1000)});
  // With n = 128, its first events are far larger than the sockets' buffers.
  const Client stuck =
      open_stream(kCompletions, fmt::format(R"({{"prompt": "{}", "n": 128, "echo": true,
        "stream": true, "return_token_ids": true}})",
                                            std::string(50'000, 'x')));
  for (size_t i = 0; i < 128; ++i) engine_.say(i, "a");
  Client other = open_stream();
  engine_.say(128, "b", Finish::kStop);
  EXPECT_EQ(read_events(other).at(0)["choices"][0]["text"], "b");
  engine_.wait_for_cancel(127);
}

TEST_F(ServerTest, DropsAClientThatNeverFinishesItsRequest) {
  start({.client_timeout = Milliseconds(300)});
  Client silent = connect();
  Client halfway = connect();
  halfway.write("POST /generate HTTP/1.1\r\nContent-Length: 9\r\n\r\n{");
  EXPECT_EQ(silent.read_until_closed(), "");
  EXPECT_EQ(halfway.read_until_closed(), "");
}

TEST_F(ServerTest, RefusesWhatIsTooLargeOrNotHttp) {
  start({.max_body_bytes = 1000});
  EXPECT_TRUE(holds(body_of(post("/generate", std::string(1 << 20, ' ')), 413), "larger than"));
  Client client = connect();
  client.write("GET /health HTTP/1.1\r\nX: " + std::string(1 << 17, 'x') + "\r\n\r\n");
  body_of(client, 431);
  client = connect();
  client.write("\x16\x03\x01 hello\r\n\r\n");
  body_of(client, 400);
}

TEST_F(ServerTest, BoundsTheUnfinishedBodiesThatItHolds) {
  constexpr int kLargest = 100'000;
  start({.max_body_bytes = kLargest});
  std::vector<Client> holders;
  for (int i = 0; i < 32; ++i) {
    holders.push_back(connect());
    holders.back().write(fmt::format("POST /tokenize HTTP/1.1\r\nContent-Length: {}\r\n\r\n{}",
                                     kLargest, std::string(kLargest - 1, ' ')));
  }
  // Each round trip gives the server a turn at the other sockets too.
  for (int i = 0; i < 100; ++i) body_of(post("/tokenize", R"({"prompt": "small"})"));
  body_of(post("/tokenize", std::string(kLargest, ' ')), 429);
}

TEST_F(ServerTest, BoundsSmallUnfinishedBodiesToo) {
  start({.max_body_bytes = 1000});
  std::vector<Client> holders;
  for (int i = 0; i < 32; ++i) {
    holders.push_back(connect());
    holders.back().write("POST /tokenize HTTP/1.1\r\nContent-Length: 1000\r\n\r\n" +
                         std::string(999, ' '));
  }
  for (int i = 0; i < 100; ++i) body_of(get("/health"));
  body_of(post("/tokenize", std::string(1000, ' ')), 429);
}

// The real routes, and a stream at /large that takes as long to write as the test wants.
class RoutesWithALargeReply : public Routes {
 public:
  using Routes::Routes;

  HttpAnswer handle(const HttpRequest& request, Wake wake) override {
    if (request.path != "/large") return Routes::handle(request, std::move(wake));
    return std::make_unique<LargeReply>(*this);
  }

  std::atomic<bool> writing = false;
  std::atomic<bool> may_finish = false;

 private:
  struct LargeReply : PendingResponse {
    explicit LargeReply(RoutesWithALargeReply& owner) : routes(owner) {}
    bool streams() const override { return true; }
    HttpResponse result() override { return {}; }
    size_t bytes_to_advance() override { return 1 << 20; }

    bool advance(std::string& /*events*/) override {
      routes.writing = true;
      routes.writing.notify_all();
      routes.may_finish.wait(false);
      return true;
    }

    RoutesWithALargeReply& routes;
  };
};

TEST(LargeReplies, HoldUpNoOtherStream) {
  ScriptedEngine engine;
  RoutesWithALargeReply routes(engine, byte_model(), {});
  HttpServer server("127.0.0.1", 0);
  server.start(routes, {1 << 20, Milliseconds(60'000)});
  Client large(server.port());
  large.post("/large", "");
  routes.writing.wait(false);
  Client other(server.port());
  other.post(kCompletions, kStreamed);
  EXPECT_NO_THROW({
    engine.say(0, "b", Finish::kStop);
    other.read_status();
    EXPECT_EQ(read_events(other).at(0)["choices"][0]["text"], "b");
  });
  routes.may_finish = true;
  routes.may_finish.notify_all();
  EXPECT_EQ(large.read_status(), 200);
}

TEST(LargeReplies, AreThoseThatRepeatMuch) {
  ScriptedEngine engine;
  Routes routes(engine, byte_model(), {});
  const auto bytes_for_a_late_token = [&](const char* path, const char* body) {
    const size_t number = engine.submitted();
    const HttpAnswer answer = routes.handle({.method = "POST", .path = path, .body = body}, [] {});
    PendingResponse& pending = *std::get<std::unique_ptr<PendingResponse>>(answer);
    engine.say(number, std::string(10'000, 'a'));
    std::string events;
    pending.advance(events);
    engine.say(number, "a");
    return pending.bytes_to_advance();
  };
  EXPECT_LT(bytes_for_a_late_token(kCompletions, kStreamed), 1000U);
  EXPECT_GT(bytes_for_a_late_token("/generate", R"({"text": "a", "stream": true,
    "sampling_params": {"max_new_tokens": null}})"),
            100'000U);
}

TEST_F(ServerTest, SpeaksContinueChunkedBodiesPipeliningAndHttp10) {
  start();
  Client client = connect();
  client.write("POST /generate HTTP/1.1\r\nExpect: 100-continue\r\n");
  client.write("Transfer-Encoding: chunked\r\n\r\n");
  EXPECT_EQ(client.read_status(), 100);
  client.write("8\r\n{\"text\":\r\n5\r\n\"hi\"}\r\n0\r\n\r\n");
  engine_.request(0);
  client.write("HEAD /v1/models HTTP/1.1\r\n\r\n");
  client.write(fmt::format("POST {} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{}", kCompletions,
                           std::string_view(kStreamed).size(), kStreamed));
  engine_.say(0, "first", Finish::kStop);
  engine_.say(1, "third", Finish::kStop);
  EXPECT_EQ(parse(body_of(client))["text"], "first");
  EXPECT_EQ(client.read_status(), 200);
  EXPECT_EQ(client.read_status(), 200);
  const std::string events = client.read_until_closed();
  EXPECT_TRUE(events.starts_with("data: {") && events.ends_with("\n\ndata: [DONE]\n\n")) << events;
}

TEST_F(ServerTest, ServesTwoThousandStreamsAtOnce) {
  constexpr size_t kStreams = 2000;
  start();
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_cur < 2 * kStreams + 64) GTEST_SKIP() << "too few file descriptors are allowed";
  std::vector<Client> clients;
  while (clients.size() < kStreams) clients.push_back(open_stream());
  for (size_t i = 0; i < kStreams; ++i) engine_.say(i, std::to_string(i));
  for (size_t i = 0; i < kStreams; ++i) {
    ASSERT_EQ(parse(clients[i].read_event())["choices"][0]["text"], std::to_string(i));
    engine_.say(i, "", Finish::kStop);
    ASSERT_EQ(read_events(clients[i]).at(0)["choices"][0]["finish_reason"], "stop");
  }
}

}  // namespace
}  // namespace lockstep::test
