// /metrics follows the requests and the status of the cell.
#include "api/server_fixture.h"

namespace lockstep::test {
namespace {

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

TEST_F(ServerTest, ShowsWindowPoolsUnderSglangsNames) {
  start();
  engine_.set_status({.load = {.used_tokens = 10,
                               .cache_tokens = 40,
                               .window_tokens = 64,
                               .window_used_tokens = 48,
                               .window_idle_tokens = 12}});
  const std::string metrics = body_of(get("/metrics"));
  for (const char* line : {
           R"(token_usage{model_name="bytes"} 0.75)",
           R"(full_token_usage{model_name="bytes"} 0.25)",
           R"(swa_token_usage{model_name="bytes"} 0.75)",
           R"(swa_used_tokens{model_name="bytes"} 48)",
           R"(swa_evictable_tokens{model_name="bytes"} 12)",
           R"(swa_available_tokens{model_name="bytes"} 4)",
       }) {
    EXPECT_TRUE(holds(metrics, fmt::format("\nsglang:{}\n", line))) << line << " in " << metrics;
  }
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

}  // namespace
}  // namespace lockstep::test
