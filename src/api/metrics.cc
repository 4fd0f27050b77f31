#include "api/metrics.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "api/metric_registry.h"
#include "base/units.h"

namespace lockstep {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;

DashboardNames shared(const std::string& name) {
  return {"sglang:" + name, "vllm:" + name};
}

DashboardNames own(const std::string& name) {
  return {"lockstep:" + name, "lockstep:" + name};
}

// Tokens a second over the last whole window.
class Throughput {
 public:
  double after(int tokens) {
    constexpr double kWindowSeconds = 2;
    const std::lock_guard lock(mutex_);
    if (const double elapsed = seconds_since(start_); elapsed >= kWindowSeconds) {
      rate_ = tokens_ / elapsed;
      tokens_ = 0;
      start_ = Clock::now();
    }
    tokens_ += tokens;
    return rate_;
  }

 private:
  std::mutex mutex_;
  Clock::time_point start_ = Clock::now();
  int64_t tokens_ = 0;
  double rate_ = 0;
};

double ratio(double part, double whole) {
  return whole > 0 ? part / whole : 0;
}

// Makes a counter follow a total that the engine keeps, and that a restart may set back to 0.
struct TotalFollower {
  Counter& counter;
  double last = 0;

  void follow(double total) {
    counter.Increment(total >= last ? total - last : total);
    last = total;
  }
};

}  // namespace

struct Metrics::Instruments {
  MetricRegistry all;
  std::mutex scraping;
  Throughput throughput;

  Counter& prompt_tokens = all.counter(shared("prompt_tokens_total"), "Prompt tokens.");
  Counter& generated = all.counter(shared("generation_tokens_total"), "Generated tokens.");
  Counter& cache_queries =
      all.counter({"", "vllm:prefix_cache_queries_total"}, "Prompt tokens looked up in the cache.");
  Counter& cache_hits = all.counter({"sglang:cached_tokens_total", "vllm:prefix_cache_hits_total"},
                                    "Prompt tokens found in the cache.");
  prometheus::Family<Counter>& endings = all.counters(
      {"sglang:num_requests_total", "vllm:request_success_total"}, "Sequences that have ended.");
  TotalFollower retractions{
      all.counter(own("retractions_total"), "Sequences sent back to the queue for lack of pages.")};
  TotalFollower incidents{all.counter(own("incidents_total"), "Faults that the cell has seen.")};
  TotalFollower restarts{
      all.counter(own("restarts_total"), "Times that the ranks were started again.")};
  prometheus::Family<Counter>& reuse =
      all.counters(own("cache_reused_tokens_total"), "Prompt tokens found in each tier.");
  TotalFollower device_reuse{reuse.Add({{"tier", "device"}})};
  TotalFollower host_reuse{reuse.Add({{"tier", "host"}})};
  TotalFollower evictions{
      all.counter(own("cache_evicted_tokens_total"), "Tokens evicted from the device.")};
  TotalFollower transferred{
      all.counter(own("transferred_tokens_total"),
                  "Tokens whose KV has moved from a prefill to a decode cell.")};
  TotalFollower failed_transfers{
      all.counter(own("failed_transfers_total"), "KV transfers given up.")};
  prometheus::Family<Counter>& rank_waits = all.counters(
      own("rank_wait_seconds_total"), "Time in communication. The others wait for the least.");
  std::map<RankId, TotalFollower> wait_of_rank;
  TotalFollower moved_experts{
      all.counter(own("moved_experts_total"), "Experts copied to another rank.")};
  prometheus::Family<Gauge>& expert_loads = all.gauges(
      own("rank_expert_load"), "Tokens of a rank's experts, over the mean of its stage.");
  Gauge& imbalance = all.gauge(own("expert_imbalance"),
                               "Tokens of a layer's busiest rank, over the mean; 0 if unknown.");
  prometheus::Family<Counter>& routed =
      all.counters(own("cell_routed_requests_total"), "Sequences that a router gave to a cell.");
  prometheus::Family<Counter>& moved =
      all.counters(own("cell_moved_requests_total"), "Those that it had to submit again.");
  prometheus::Family<Gauge>& cell_open =
      all.gauges(own("cell_open_requests"), "Those that the cell is working on.");
  prometheus::Family<Gauge>& cell_ready =
      all.gauges(own("cell_ready"), "1 while a router can use a cell.");
  std::set<prometheus::Labels> listed_cells;

  Counter& verifications = all.counter({"sglang:spec_verify_calls_total", ""},
                                       "Decoding rows under speculation, with or without drafts.");
  Counter& drafted_rows =
      all.counter({"", "vllm:spec_decode_num_drafts_total"}, "Decoding rows that had drafts.");
  Counter& drafts = all.counter({"", "vllm:spec_decode_num_draft_tokens_total"}, "Drafted tokens.");
  Counter& accepted =
      all.counter({"", "vllm:spec_decode_num_accepted_tokens_total"}, "Accepted drafts.");
  prometheus::Family<Counter>& accepted_at =
      all.counters({"", "vllm:spec_decode_num_accepted_tokens_per_pos_total"},
                   "Accepted drafts, by their place in the chain.");
  std::array<std::atomic<Counter*>, kMaxDrafts> accepted_at_place{};  // Made on first use.
  Gauge& accept_length =
      all.gauge({"sglang:spec_accept_length", ""}, "Tokens from a decoding row.");
  Gauge& accept_rate = all.gauge({"sglang:spec_accept_rate", ""}, "Share of drafts accepted.");

  prometheus::Family<Gauge>& cached =
      all.gauges(own("cache_idle_tokens"), "Tokens that only the prefix cache keeps, by tier.");
  prometheus::Family<Gauge>& states = all.gauges(own("state"), "1 for the cell's state.");
  Gauge& running =
      all.gauge({"sglang:num_running_reqs", "vllm:num_requests_running"}, "Running sequences.");
  Gauge& waiting =
      all.gauge({"sglang:num_queue_reqs", "vllm:num_requests_waiting"}, "Waiting sequences.");
  Gauge& cache_usage =
      all.gauge({"sglang:token_usage", "vllm:kv_cache_usage_perc"},
                "Share of the KV cache in use, from 0 to 1, in the fuller kind of pool.");
  Gauge& full_usage =
      all.gauge({"sglang:full_token_usage", ""}, "Share of the pages for whole contexts in use.");
  Gauge& window_usage =
      all.gauge({"sglang:swa_token_usage", ""}, "Share of the window pools in use.");
  Gauge& window_used =
      all.gauge({"sglang:swa_used_tokens", ""}, "Window tokens that are held or reserved.");
  Gauge& window_idle =
      all.gauge({"sglang:swa_evictable_tokens", ""}, "Window tokens that only checkpoints keep.");
  Gauge& window_free =
      all.gauge({"sglang:swa_available_tokens", ""}, "Window tokens that are free.");
  Gauge& used_tokens = all.gauge({"sglang:num_used_tokens", ""}, "Tokens in held pages.");
  Gauge& rate = all.gauge({"sglang:gen_throughput", ""}, "Generated tokens a second.");
  Gauge& hit_rate =
      all.gauge({"sglang:cache_hit_rate", ""}, "Share of prompt tokens found in the cache.");
  Gauge& open_transfers = all.gauge(own("open_transfers"), "KV transfers under way.");
  Gauge& ready = all.gauge(own("ready"), "1 while the cell is ready.");
  Gauge& left_out_nodes = all.gauge(own("left_out_nodes"), "Nodes that the cell serves without.");
  Gauge& epoch = all.gauge(own("epoch"), "Rises each time the ranks are started.");

  Histogram& first_token =
      all.times(shared("time_to_first_token_seconds"), "Time to a sequence's first token.");
  Histogram& gap = all.times(shared("inter_token_latency_seconds"), "Time between two tokens.");
  Histogram& latency =
      all.times(shared("e2e_request_latency_seconds"), "Time to a sequence's end.");
  Histogram& mean_gap = all.times(
      {"sglang:time_per_output_token_seconds", "vllm:request_time_per_output_token_seconds"},
      "A sequence's mean time between tokens.");
  Histogram& queue_time =
      all.times({"sglang:queue_time_seconds", "vllm:request_queue_time_seconds"},
                "Time until a sequence starts to run.");
  Histogram& prefill_time =
      all.times({"", "vllm:request_prefill_time_seconds"}, "Time from then to its first token.");
  Histogram& decode_time = all.times({"", "vllm:request_decode_time_seconds"},
                                     "Time from a sequence's first token to its last.");
  Histogram& prompt_length =
      all.lengths({"", "vllm:request_prompt_tokens"}, "A sequence's prompt tokens.");
  Histogram& output_length =
      all.lengths({"", "vllm:request_generation_tokens"}, "A sequence's generated tokens.");

  Instruments(MetricNames names, const std::string& model_name) : all(names, model_name) {
    for (const FinishReason ending :
         {FinishReason::kStopToken, FinishReason::kLength, FinishReason::kAborted}) {
      ended_by(ending);
    }
  }

  Counter& ended_by(FinishReason ending) {
    return endings.Add({{"finished_reason", name_of(ending)}});
  }

  void follow_health(const CellStatus& cell) {
    incidents.follow(cell.incidents_total);
    restarts.follow(cell.restarts);
    ready.Set(cell.state == CellState::kReady ? 1 : 0);
    epoch.Set(cell.epoch);
    left_out_nodes.Set(static_cast<double>(cell.left_out_nodes.size()));
    using enum CellState;
    for (const CellState state :
         {kStarting, kReady, kStalled, kRecovering, kPaused, kSleeping, kFailed, kDraining}) {
      states.Add({{"state", name_of(state)}}).Set(cell.state == state ? 1 : 0);
    }
    for (const RankStatus& rank : cell.ranks) {
      Counter& counter = rank_waits.Add({{"rank", std::to_string(rank.rank.value)}});
      wait_of_rank.emplace(rank.rank, TotalFollower{counter})
          .first->second.follow(rank.wait_seconds);
    }
  }

  void follow_balance(const BalanceStatus& balance) {
    moved_experts.follow(balance.moved_experts);
    imbalance.Set(balance.imbalance);
    for (size_t rank = 0; rank < balance.rank_loads.size(); ++rank) {
      expert_loads.Add({{"rank", std::to_string(rank)}}).Set(balance.rank_loads[rank]);
    }
  }

  void follow_load(const LoadStatus& load) {
    retractions.follow(load.retractions);
    running.Set(load.running);
    waiting.Set(load.waiting);
    full_usage.Set(ratio(load.used_tokens, load.cache_tokens));
    window_usage.Set(ratio(load.window_used_tokens, load.window_tokens));
    cache_usage.Set(std::max(full_usage.Value(), window_usage.Value()));
    window_used.Set(load.window_used_tokens);
    window_idle.Set(load.window_idle_tokens);
    window_free.Set(load.window_tokens - load.window_used_tokens - load.window_idle_tokens);
    used_tokens.Set(load.used_tokens);
    cached.Add({{"tier", "device"}}).Set(load.idle_tokens);
    cached.Add({{"tier", "host"}}).Set(load.host_tokens);
    device_reuse.follow(load.reused_tokens - load.reloaded_tokens);
    host_reuse.follow(load.reloaded_tokens);
    evictions.follow(load.evicted_tokens);
    open_transfers.Set(load.open_transfers);
    transferred.follow(load.transferred_tokens);
    failed_transfers.follow(load.failed_transfers);
  }

  void count_token() {
    generated.Increment();
    throughput.after(1);
  }
};

Metrics::Metrics(MetricNames names, const std::string& model_name)
    : instruments_(std::make_unique<Instruments>(names, model_name)) {}

Metrics::~Metrics() = default;

void Metrics::count_admission(double wait) {
  instruments_->queue_time.Observe(wait);
}

void Metrics::count_prompt(const ReplySequence& sequence) {
  instruments_->prompt_tokens.Increment(sequence.prompt().size());
  instruments_->cache_queries.Increment(sequence.prompt().size());
  instruments_->cache_hits.Increment(sequence.cached_tokens);
}

void Metrics::count_first_token(double wait, double since_admission) {
  instruments_->count_token();
  instruments_->prefill_time.Observe(since_admission);
  instruments_->first_token.Observe(wait);
}

void Metrics::count_later_token(double gap) {
  instruments_->count_token();
  instruments_->gap.Observe(gap);
}

void Metrics::count_verification(Verification verification) {
  Instruments& in = *instruments_;
  in.verifications.Increment();
  if (verification.drafts == 0) return;
  in.drafted_rows.Increment();
  in.drafts.Increment(verification.drafts);
  in.accepted.Increment(verification.accepted);
  for (int place = 0; place < std::min<int>(verification.accepted, kMaxDrafts); ++place) {
    std::atomic<Counter*>& counter = in.accepted_at_place.at(place);
    if (counter == nullptr) counter = &in.accepted_at.Add({{"position", std::to_string(place)}});
    counter.load()->Increment();
  }
}

void Metrics::count_ending(const ReplySequence& sequence, double decode_time) {
  Instruments& in = *instruments_;
  const size_t tokens = sequence.tokens.size();
  in.ended_by(*sequence.ending).Increment();
  in.latency.Observe(sequence.seconds);
  in.decode_time.Observe(decode_time);
  in.prompt_length.Observe(sequence.prompt().size());
  in.output_length.Observe(tokens);
  if (tokens > 1) in.mean_gap.Observe(decode_time / (tokens - 1));
}

void Metrics::follow_cells(const std::vector<RoutedCell>& cells) {
  Instruments& in = *instruments_;
  const std::lock_guard lock(in.scraping);
  const auto raise = [](Counter& counter, double total) {
    counter.Increment(std::max(0.0, total - counter.Value()));
  };
  std::set<prometheus::Labels> removed = std::exchange(in.listed_cells, {});
  for (const RoutedCell& cell : cells) {
    const prometheus::Labels labels = {{"cell", cell.url}, {"role", cell.role}};
    in.listed_cells.insert(labels);
    removed.erase(labels);
    raise(in.routed.Add(labels), cell.routed_requests);
    raise(in.moved.Add(labels), cell.moved_requests);
    in.cell_open.Add(labels).Set(cell.open_requests);
    in.cell_ready.Add(labels).Set(cell.state == name_of(CellState::kReady) ? 1 : 0);
  }
  for (const prometheus::Labels& labels : removed) {
    for (auto* family : {&in.routed, &in.moved}) family->Remove(&family->Add(labels));
    for (auto* family : {&in.cell_open, &in.cell_ready}) family->Remove(&family->Add(labels));
  }
}

std::string Metrics::scrape(const CellStatus& cell) {
  Instruments& in = *instruments_;
  const std::lock_guard lock(in.scraping);
  in.follow_health(cell);
  in.follow_load(cell.load);
  in.follow_balance(cell.balance);
  in.rate.Set(in.throughput.after(0));
  in.hit_rate.Set(ratio(in.cache_hits.Value(), in.cache_queries.Value()));
  const double verifications = in.verifications.Value();
  in.accept_length.Set(ratio(verifications + in.accepted.Value(), verifications));
  in.accept_rate.Set(ratio(in.accepted.Value(), in.drafts.Value()));
  return in.all.text();
}

}  // namespace lockstep
