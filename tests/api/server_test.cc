#include "api/server.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include "api/harness.h"
#include "api/http_server.h"
#include "api/offline.h"
#include "api/routes.h"
#include "base/json.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

constexpr const char* kChat = "/v1/chat/completions";
constexpr const char* kCompletions = "/v1/completions";
constexpr const char* kStreamed = R"({"prompt": "hi", "stream": true, "max_tokens": null})";

Json parse(std::string_view text) {
  return parse_json(text, "the reply");
}

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::vector<Json> read_events(Client& client) {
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

TEST_F(ServerTest, PassesEverySamplingFieldOnAndFallsBackOnTheModelsDefaults) {
  ServedModel model = byte_model();
  model.sampling = {.temperature = 0.5, .top_p = 0.75};
  start({}, model);
  const Client client = post(kCompletions, R"({"prompt": [1, 2], "n": 2, "seed": 7, "top_p": 0.25,
    "top_k": 5, "min_p": 0.125, "frequency_penalty": 1, "presence_penalty": -1, "min_tokens": 3,
    "repetition_penalty": 1.5, "logit_bias": {"9": -4}, "stop_token_ids": [8], "logprobs": 2})");
  const SamplingParams expected{.temperature = 0.5,
                                .top_k = 5,
                                .top_p = 0.25,
                                .min_p = 0.125,
                                .seed = 7,
                                .frequency_penalty = 1,
                                .presence_penalty = -1,
                                .repetition_penalty = 1.5,
                                .logit_bias = {{9, -4}},
                                .stop_tokens = {8, kEos},
                                .min_tokens = 3,
                                .top_logprobs = 2};
  EXPECT_EQ(wire::encode(engine_.request(0).sampling), wire::encode(expected));
  EXPECT_EQ(engine_.request(0).max_tokens, 16);
  EXPECT_EQ(engine_.request(1).sampling.seed, 8U);
}

TEST_F(ServerTest, SubmitsNothingOfABatchWithOneBadPrompt) {
  start();
  Json error =
      parse(body_of(post(kCompletions, R"({"prompt": [[1], [999]], "stream": true})"), 400));
  EXPECT_EQ(error["param"], "prompt[1]");
  EXPECT_EQ(engine_.submitted(), 0U);
}

TEST_F(ServerTest, CancelsWhenTheClientLeaves) {
  start();
  open_stream();
  engine_.wait_for_cancel(0);
  {
    const Client waiting = post(kCompletions, R"({"prompt": "hi", "n": 2})");
    engine_.request(2);
  }
  engine_.wait_for_cancel(1);
  engine_.wait_for_cancel(2);
}

TEST_F(ServerTest, CutsTextIdsAndLogprobsAtAStopStringThatComesBeforeTheCap) {
  start();
  Client client = post("/generate", R"({"text": "hi", "return_logprob": true,
    "sampling_params": {"stop": ["bc"], "max_new_tokens": 5}})");
  engine_.say(0, "abcde", Finish::kLength);
  Json reply = parse(body_of(client));
  EXPECT_EQ(reply["text"], "a");
  EXPECT_EQ(reply["output_ids"], parse("[97, 98, 99]"));
  EXPECT_EQ(reply["meta_info"]["output_token_logprobs"].size(), 3U);
  EXPECT_EQ(reply["meta_info"]["finish_reason"], parse(R"({"type": "stop", "matched": "bc"})"));

  client.post(kCompletions, R"({"prompt": "hi", "stop": "!"})");
  engine_.say(1, "a!");
  engine_.wait_for_cancel(1);
}

TEST_F(ServerTest, StreamsWholeCharactersAndOneLineAnEvent) {
  start();
  Client client = open_stream();
  std::string joined;
  for (const char byte : std::string("\"\\\n\x01\u20ac\u2028\xF0\x9F")) {
    engine_.say(0, {&byte, 1});
    const std::string event = client.read_event();
    EXPECT_FALSE(holds(event, "\u2028"));
    joined += parse(event)["choices"][0]["text"];
  }
  engine_.say(0, "", Finish::kLength);
  joined += read_events(client).at(0)["choices"][0]["text"];
  EXPECT_EQ(joined, "\"\\\n\x01\u20ac\u2028\uFFFD");
}

TEST_F(ServerTest, ReportsAFailureAsAnEventOrA503) {
  start();
  const RequestUpdate failure{.finish = Finish::kFailed, .error = "rank 3 crashed"};
  Client stream = open_stream();
  engine_.say(0, "a");
  engine_.send(0, failure);
  std::vector<Json> events = read_events(stream);
  ASSERT_EQ(events.size(), 2U);
  EXPECT_EQ(events[0]["choices"][0]["text"], "a");
  EXPECT_EQ(events[1]["error"]["message"], "rank 3 crashed");

  Client whole = post(kCompletions, R"({"prompt": "hi", "n": 2})");
  engine_.send(1, failure);
  EXPECT_EQ(parse(body_of(whole, 503))["message"], "rank 3 crashed");
  engine_.wait_for_cancel(2);
}

TEST_F(ServerTest, AFailedCellNamesItsIncident) {
  start();
  const Incident incident{.kind = "rank_crashed",
                          .ranks = {RankId{3}},
                          .step = 12,
                          .op = "layers.4",
                          .message = "rank 3 died",
                          .hosts = {"b"},
                          .layer = 4,
                          .waits = {"0 waits"},
                          .advice = "look",
                          .epoch = 2,
                          .time = 1.5,
                          .outcome = "failed"};
  engine_.set_status({.state = CellState::kFailed, .incidents = {incident}});
  EXPECT_EQ(body_of(get("/health"), 503), "");
  EXPECT_TRUE(holds(body_of(post(kCompletions, kStreamed), 503), "rank 3 died"));
  EXPECT_EQ(parse(body_of(get("/cluster")))["incidents"], parse(R"([{"kind": "rank_crashed",
    "ranks": [3], "step": 12, "op": "layers.4", "message": "rank 3 died", "hosts": ["b"],
    "layer": 4, "waits": ["0 waits"], "advice": "look", "epoch": 2, "time": 1.5,
    "outcome": "failed", "file": null}])"));
}

TEST_F(ServerTest, ARequestWaitsForACellThatIsNotHealthyYet) {
  start();
  for (const auto& [state, name] : {std::pair{CellState::kStarting, "starting"},
                                    {CellState::kStalled, "stalled"},
                                    {CellState::kRecovering, "recovering"}}) {
    engine_.set_status({.state = state});
    const size_t number = engine_.submitted();
    Client early = post(kCompletions, R"({"prompt": "hi"})");
    body_of(get("/health"), 503);
    EXPECT_EQ(parse(body_of(get("/cluster")))["state"], name);
    engine_.say(number, "ok", Finish::kStop);
    EXPECT_EQ(parse(body_of(early))["choices"][0]["text"], "ok");
  }
}

TEST_F(ServerTest, OnlyADefaultLimitShrinksToACacheThatTurnsOutSmall) {
  start();
  Client unlimited = post(kCompletions, R"({"prompt": "hi", "max_tokens": null})");
  EXPECT_EQ(engine_.request(0).max_tokens, (1 << 20) - 2);
  Client limited = post(kCompletions, R"({"prompt": "hi", "max_tokens": 100})");
  engine_.request(1);
  engine_.cache_tokens = 64;
  for (const size_t number : {0, 1}) engine_.send(number, {.finish = Finish::kFailed});
  body_of(limited, 503);
  EXPECT_EQ(engine_.request(2).max_tokens, 62);
  engine_.say(2, "ok", Finish::kStop);
  EXPECT_EQ(parse(body_of(unlimited))["choices"][0]["text"], "ok");
}

TEST_F(ServerTest, SaltsAndFlushesTheCache) {
  start();
  const Client client = post("/generate", R"({"text": "hi", "cache_salt": "team"})");
  EXPECT_EQ(engine_.request(0).cache_salt, "team");
  EXPECT_TRUE(body_of(get("/flush_cache")).starts_with("Cache flushed."));
  engine_.set_status({.state = CellState::kReady, .load = {.waiting = 1}});
  body_of(post("/flush_cache", ""), 400);
  EXPECT_EQ(engine_.flushes, 1);
}

TEST_F(ServerTest, EachChoiceGetsAConstraintOfItsOwnAndABadGrammarNoStream) {
  start();
  const Client client = open_stream(kChat, R"({"messages": [{"role": "user", "content": "hi"}],
    "regex": "a+", "n": 2, "enable_thinking": true, "stream": true})");
  EXPECT_NE(engine_.request(0).constraint, engine_.request(1).constraint);
  EXPECT_TRUE(allows(*engine_.request(1).constraint, "Hm.</think>aa"));
  for (int attempt = 0; attempt < 2; ++attempt) {
    Client bad = post(kCompletions, R"({"prompt": "hi", "regex": "(", "stream": true})");
    EXPECT_EQ(parse(body_of(bad, 400))["param"], "regex");
  }
}

// The real routes, but whatever may take long does, until the test ends that.
class HeldRoutes : public Routes {
 public:
  using Routes::Routes;

  HttpAnswer handle(const HttpRequest& request, Wake wake) override {
    if (request.may_take_long) held.wait(true);
    return Routes::handle(request, std::move(wake));
  }

  std::atomic<bool> held = false;
};

TEST(Compiling, HoldsUpNeitherFreeTextNorAKnownGrammar) {
  ScriptedEngine engine;
  HeldRoutes routes(engine, byte_model(), {});
  HttpServer server("127.0.0.1", 0);
  server.start(routes, {1 << 20, Milliseconds(60'000)});
  const auto post = [&](std::string_view regex) {
    Client client(server.port());
    client.post(kCompletions,
                fmt::format(R"({{"prompt": "a", "regex": "{}", "stream": true}})", regex));
    return client;
  };
  EXPECT_EQ(post("known").read_status(), 200);
  routes.held = true;
  std::vector<Client> slow;  // More of them than there are workers.
  for (int i = 0; i < 12; ++i) slow.push_back(post(std::to_string(i)));
  EXPECT_NO_THROW(EXPECT_EQ(post("").read_status(), 200));
  EXPECT_NO_THROW(EXPECT_EQ(post("known").read_status(), 200));
  EXPECT_EQ(engine.submitted(), 3U);
  routes.held = false;
  routes.held.notify_all();
  for (Client& client : slow) EXPECT_EQ(client.read_status(), 200);
}

TEST_F(ServerTest, TheHealthProbeTakesOutputForAnyoneButNotAFailure) {
  start();
  const Client busy = open_stream();
  Client probe = get("/health_generate");
  engine_.request(1);
  engine_.say(0, "a");
  EXPECT_EQ(probe.read_status(), 200);
  engine_.wait_for_cancel(1);

  probe = get("/health_generate");
  engine_.send(2, {.finish = Finish::kFailed});
  EXPECT_EQ(probe.read_status(), 503);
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

TEST_F(ServerTest, AbortsOnlyTheNamedPromptOfABatch) {
  start();
  Client client = post("/generate", R"({"text": ["a", "b"], "rid": "job"})");
  engine_.say(1, "x");
  body_of(post("/abort_request", R"({"rid": "job_1"})"));
  engine_.wait_for_cancel(1);
  engine_.say(0, "y", Finish::kStop);
  Json reply = parse(body_of(client));
  EXPECT_EQ(reply[0]["meta_info"]["finish_reason"]["matched"], kEos);
  EXPECT_EQ(reply[1]["meta_info"]["finish_reason"]["type"], "abort");
  EXPECT_EQ(reply[1]["text"], "x");
}

TEST_F(ServerTest, AFullQueueGivesA429UntilThereIsRoom) {
  start({.max_open_sequences = 2});
  EXPECT_TRUE(holds(body_of(post(kCompletions, R"({"prompt": "a", "n": 3})"), 400), "split it"));
  Client first = open_stream();
  const Client second = open_stream();
  body_of(post(kCompletions, kStreamed), 429);
  engine_.say(0, "", Finish::kStop);
  read_events(first);
  open_stream();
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

TEST_F(ServerTest, CountsUnderVllmsNames) {
  start({.metric_names = MetricNames::kVllm});
  engine_.set_status({.state = CellState::kReady, .load = {.used_tokens = 1, .cache_tokens = 4}});
  Client client = post(kCompletions, R"({"prompt": "hi"})");
  engine_.say(0, "abc", Finish::kLength);
  body_of(client);
  const std::string metrics = body_of(get("/metrics"));
  for (const char* line : {
           R"(vllm:prompt_tokens_total{model_name="bytes"} 2)",
           R"(vllm:generation_tokens_total{model_name="bytes"} 3)",
           R"(vllm:inter_token_latency_seconds_count{model_name="bytes"} 2)",
           R"(vllm:request_queue_time_seconds_count{model_name="bytes"} 1)",
           R"(vllm:request_prefill_time_seconds_count{model_name="bytes"} 1)",
           R"(vllm:kv_cache_usage_perc{model_name="bytes"} 0.25)",
           R"(vllm:request_success_total{model_name="bytes",finished_reason="length"} 1)",
       }) {
    EXPECT_TRUE(holds(metrics, fmt::format("\n{}\n", line))) << line << " is not in " << metrics;
  }
  EXPECT_FALSE(holds(metrics, "sglang:"));
}

TEST_F(ServerTest, CountsIncidentsRestartsTiersAndWaitsAcrossEpochs) {
  start();
  engine_.set_status({.load = {.reused_tokens = 50, .reloaded_tokens = 20}});
  body_of(get("/metrics"));
  engine_.set_status({.state = CellState::kRecovering,
                      .ranks = {{.rank = {7}, .wait_seconds = 2.5}},
                      .load = {.host_tokens = 64, .reused_tokens = 4, .transferred_tokens = 9},
                      .incidents_total = 3,
                      .restarts = 2});
  const std::string metrics = body_of(get("/metrics"));
  for (const char* line : {
           R"(incidents_total{model_name="bytes"} 3)",
           R"(restarts_total{model_name="bytes"} 2)",
           R"(transferred_tokens_total{model_name="bytes"} 9)",
           R"(state{model_name="bytes",state="recovering"} 1)",
           R"(state{model_name="bytes",state="starting"} 0)",
           R"(rank_wait_seconds_total{model_name="bytes",rank="7"} 2.5)",
           R"(cache_idle_tokens{model_name="bytes",tier="host"} 64)",
           R"(cache_reused_tokens_total{model_name="bytes",tier="device"} 34)",
           R"(cache_reused_tokens_total{model_name="bytes",tier="host"} 20)",
       }) {
    EXPECT_TRUE(holds(metrics, fmt::format("\nlockstep:{}\n", line))) << line << " in " << metrics;
  }
}

TEST_F(ServerTest, ADecodeCellTakesThePrefillCellFromTheRequest) {
  start({.takes_kv_source = true});
  const Client one = post(kCompletions, R"({"prompt": "hi", "bootstrap_host": "gpu-a"})");
  EXPECT_EQ(engine_.request(0).kv_source, "gpu-a:8998");
  const Client batch = post("/generate", R"({"text": ["a", "b"], "bootstrap_room": [1, 2],
      "bootstrap_host": ["::1", "gpu-b"], "bootstrap_port": [7, 8]})");
  EXPECT_EQ(engine_.request(1).kv_source, "[::1]:7");
  EXPECT_EQ(engine_.request(2).kv_source, "gpu-b:8");
  const Json error = parse(body_of(post(kCompletions, R"({"prompt": "hi",
      "bootstrap_host": "a b"})"),
                                   400));
  EXPECT_EQ(error["param"], "bootstrap_host");
}

TEST_F(ServerTest, OtherCellsIgnoreAPrefillCell) {
  start();
  const Client client = post(kCompletions, R"({"prompt": "hi", "bootstrap_host": "gpu-a"})");
  EXPECT_EQ(engine_.request(0).kv_source, "");
}

class ToolCallTest : public ServerTest {
 protected:
  static constexpr std::string_view kOutput =
      "Hm.</think>On it.<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>"
      "\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 2}}\n</tool_call>";

  void SetUp() override { start(); }

  static std::string request(std::string_view more) {
    return fmt::format(R"({{"messages": [{{"role": "user", "content": "hi"}}], {},
      "tools": [{{"type": "function", "function": {{"name": "add"}}}}],
      "thinking": {{"type": "enabled"}}}})",
                       more);
  }

  Json whole_choice(std::string_view more, std::string_view output, Finish finish) {
    const size_t number = engine_.submitted();
    Client client = post(kChat, request(more));
    engine_.say(number, output, finish);
    return parse(body_of(client))["choices"][0];
  }

  // Joins deltas as clients do.
  static Json join(std::vector<Json> events) {
    Json message = parse(R"({"content": "", "reasoning_content": "", "reasoning": ""})");
    for (Json& event : events) {
      Json& delta = event["choices"][0]["delta"];
      EXPECT_LE(delta.count("content") + delta.count("reasoning") + delta.count("tool_calls"), 1U);
      for (const char* channel : {"content", "reasoning_content", "reasoning"}) {
        message[channel].get_ref<std::string&>() += delta.value(channel, "");
      }
      for (Json& call : delta["tool_calls"]) {
        Json& function = message["functions"][call["index"].get<size_t>()];
        EXPECT_EQ(call.contains("id"), function.is_null());
        if (function.is_null()) {
          function = call["function"];
        } else {
          function["arguments"].get_ref<std::string&>() += call["function"]["arguments"];
        }
      }
    }
    return message;
  }
};

TEST_F(ToolCallTest, DeltasJoinToTheWholeReplyWhereverTheOutputIsCut) {
  Json choice = whole_choice(R"("stream": false)", kOutput, Finish::kStop);
  Json& calls = choice["message"]["tool_calls"];
  EXPECT_EQ(choice["finish_reason"], "tool_calls");
  ASSERT_EQ(calls.size(), 2U);
  EXPECT_NE(calls[0]["id"], calls[1]["id"]);
  EXPECT_EQ(parse(calls[1]["function"]["arguments"].get<std::string>()), parse(R"({"a": 2})"));
  Json expected = parse(R"({"content": "On it.", "reasoning_content": "Hm.", "reasoning": "Hm."})");
  for (const auto& [name, text] : expected.items()) EXPECT_EQ(choice["message"][name], text);
  expected["functions"] = {calls[0]["function"], calls[1]["function"]};

  for (size_t cut = 1; cut < kOutput.size(); ++cut) {
    Client client = open_stream(kChat, request(R"("stream": true)"));
    engine_.say(cut, kOutput.substr(0, cut));
    std::vector<Json> events = {parse(client.read_event())};
    engine_.say(cut, kOutput.substr(cut), Finish::kStop);
    for (Json& event : read_events(client)) events.push_back(std::move(event));
    EXPECT_EQ(events.front()["choices"][0]["delta"]["role"], "assistant");
    EXPECT_EQ(events.back()["choices"][0]["finish_reason"], "tool_calls");
    ASSERT_EQ(join(events), expected) << "cut at " << cut;
  }
}

TEST_F(ToolCallTest, ACallCutShortIsNotReportedAsComplete) {
  const std::string_view unfinished = kOutput.substr(0, kOutput.find("1}"));
  EXPECT_EQ(whole_choice(R"("n": 1)", unfinished, Finish::kLength)["finish_reason"], "length");
  EXPECT_EQ(whole_choice(R"("n": 1)", unfinished, Finish::kStop)["finish_reason"], "stop");
}

TEST_F(ToolCallTest, HonoursTheFieldsThatTurnPartsOff) {
  Json single = whole_choice(R"("parallel_tool_calls": false)", kOutput, Finish::kStop);
  EXPECT_EQ(single["message"]["tool_calls"].size(), 1U);
  Json plain =
      whole_choice(R"("tool_choice": "none", "separate_reasoning": false)", kOutput, Finish::kStop);
  EXPECT_EQ(plain["message"]["content"], kOutput);

  const auto prompt = [&](std::string_view more) {
    return parse(body_of(post("/tokenize", request(more))))["prompt"];
  };
  EXPECT_EQ(prompt(R"("tool_choice": "auto")"), "[add]hi<think>");
  EXPECT_EQ(prompt(R"("tool_choice": "none")"), "hi<think>");
  EXPECT_EQ(prompt(R"("chat_template_kwargs": {"enable_thinking": false})"), "[add]hi");
}

TEST(Offline, DeliversTextRepliesAndFailures) {
  ScriptedEngine engine;
  OfflineFront front(engine, byte_model());
  std::string text;
  std::string reply;
  std::string failure;
  const OfflineFront::Receiver receiver{[&](std::string_view more) { text += more; },
                                        [&](const std::string& json) { reply = json; },
                                        [&](const std::string& message) { failure = message; }};
  EXPECT_TRUE(fails_with([&] { front.submit("{}", receiver); }, {"text", "input_ids"}));
  front.submit(R"({"text": "a", "sampling_params": {"stop": "!"}})", receiver);
  front.submit(R"({"input_ids": [1]})", receiver);
  engine.say(0, "yes!no");
  front.wait(1);
  EXPECT_EQ(text, "yes");
  EXPECT_EQ(parse(reply)["text"], "yes");
  engine.send(1, {.finish = Finish::kFailed, .error = "lost"});
  front.wait();
  EXPECT_EQ(failure, "lost");
}

}  // namespace
}  // namespace lockstep::test
