// What the routes pass to the engine, and what they make of its answers.
#include "api/offline.h"
#include "api/routes.h"
#include "api/server_fixture.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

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

TEST(Compiling, CostlyGrammarsHoldUpNeitherFreeTextNorCheapOnes) {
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
  for (int i = 0; i < 12; ++i) slow.push_back(post("a{20000}"));
  EXPECT_NO_THROW(EXPECT_EQ(post("new").read_status(), 200));
  EXPECT_NO_THROW(EXPECT_EQ(post("").read_status(), 200));
  EXPECT_NO_THROW(EXPECT_EQ(post("known").read_status(), 200));
  EXPECT_EQ(engine.submitted(), 4U);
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

TEST(Offline, DeliversTextRepliesAndFailures) {
  ScriptedEngine engine;
  OfflineFront front(engine, byte_model());
  std::string text;
  std::string reply;
  std::string failure;
  const OfflineFront::Receiver receiver{[&](std::string_view more) { text += more; },
                                        [&](const std::string& json) { reply = json; },
                                        [&](const std::string& message) { failure = message; }};
  EXPECT_TRUE(fails_with([&] { front.submit(0, "{}", receiver); }, {"text", "input_ids"}));
  front.submit(1, R"({"text": "a", "sampling_params": {"stop": "!"}})", receiver);
  front.submit(2, R"({"input_ids": [1]})", receiver);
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
