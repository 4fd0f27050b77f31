// In each form of expert exchange, real CPU ranks execute a verified pass and nothing else.
#include "worker/executor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "comm/forked_ranks.h"
#include "model/checkpoint.h"
#include "program/verifier.h"
#include "worker/slot_table.h"

namespace lockstep::test {
namespace {

// The ops that were enqueued, each with the calls to transport or peer memory that followed it.
using Trace = std::vector<std::pair<int32_t, std::string>>;

class TracedBackend final : public Backend {
 public:
  TracedBackend(Backend& real, Trace& trace) : real_(real), trace_(trace) {}

  void enqueue(int32_t op) override {
    trace_.emplace_back(op, "");
    real_.enqueue(op);
  }
  void begin_step(Batch& batch) override { real_.begin_step(batch); }
  void end_step() override { real_.end_step(); }
  void* address(BufferId buffer) override { return real_.address(buffer); }
  void read(const Block& block, void* data) override { real_.read(block, data); }

  // The executor has no business with these.
  DeviceInfo info() const override { std::abort(); }
  void bind(const Program&, const Limits&) override { std::abort(); }
  void write(const Block&, const void*) override { std::abort(); }
  void fill_random(const Block&, const RandomValues&) override { std::abort(); }
  void finish_loading() override { std::abort(); }
  void allocate_pages(PoolSizes) override { std::abort(); }
  std::optional<StepOutput> collect(Milliseconds) override { std::abort(); }
  void capture(int32_t, const std::function<void()>&) override { std::abort(); }
  void replay(int32_t) override { std::abort(); }
  void* stream() override { std::abort(); }
  void copy(void*, const void*, int64_t, bool) override { std::abort(); }
  double measure_bandwidth() override { std::abort(); }

 private:
  Backend& real_;
  Trace& trace_;
};

class TracedLinks final : public Transport, public PeerLinks {
 public:
  TracedLinks(Transport& transport, PeerLinks* peers, Trace& trace)
      : transport_(transport), peers_(peers), trace_(trace) {}

  Ticket start(const Collective& collective) override {
    constexpr std::array kNames = {"sum",     "broadcast", "gather", "transfer", "all-gather",
                                   "scatter", "counts",    "rows",   "rows"};
    note(kNames.at(static_cast<size_t>(collective.pattern)));
    return transport_.start(collective);
  }
  void send(int32_t op, const ExchangeBuffers& rows) override {
    note("send");
    peers_->send(op, rows);
  }
  void receive(int32_t op, const ExchangeBuffers& rows) override {
    note("receive");
    peers_->receive(op, rows);
  }
  void combine(int32_t op, const ExchangeBuffers& rows) override {
    note("combine");
    peers_->combine(op, rows);
  }
  void finish(Ticket ticket) override { transport_.finish(ticket); }
  void check() override { transport_.check(); }

  void all_reduce(int32_t, const Collective&) override { std::abort(); }
  std::string address() override { std::abort(); }
  void connect(std::span<const std::string>) override { std::abort(); }
  std::string map_inboxes(std::span<const std::string>) override { std::abort(); }

 private:
  void note(const char* call) { trace_.back().second += fmt::format("{};", call); }

  Transport& transport_;
  PeerLinks* peers_;
  Trace& trace_;
};

// What an op must call, going by what it states.
std::string calls_of(const Program& program, const op::Any& body) {
  using enum ExchangeForm;
  const auto* finish = std::get_if<op::Finish>(&body);
  const op::Any& begun = finish != nullptr ? program.ops[finish->start].body : body;
  const bool dispatches = std::holds_alternative<op::Dispatch>(begun);
  if (const op::Exchange* exchange = exchange_of(begun)) {
    if (exchange->hop == op::Hop::kRail) {
      return finish != nullptr                          ? ""
             : dispatches && exchange->form == kCounted ? "counts;rows;"
                                                        : "rows;";
    }
    if (finish != nullptr)
      return dispatches && exchange->form == kDeviceInitiated ? "receive;" : "";
    if (exchange->form == kGathered) return dispatches ? "all-gather;" : "scatter;";
    if (exchange->form == kCounted) return dispatches ? "counts;rows;rows;rows;" : "rows;";
    return dispatches ? "send;" : "combine;";
  }
  const auto* start = std::get_if<op::Start>(&body);
  const std::map<op::Pattern, std::string> calls = {{op::Pattern::kAllReduce, "sum;"},
                                                    {op::Pattern::kBroadcast, "broadcast;"},
                                                    {op::Pattern::kGather, "gather;"},
                                                    {op::Pattern::kAllGather, "all-gather;"}};
  return start != nullptr ? calls.at(start->pattern) : "";
}

void run_rank(ForkedRanks& ranks, const Shard& shard, int32_t pass) {
  const Layout& layout = ranks.layout;
  const Program& program = shard.program;
  const auto page = std::make_unique<RankPage>();
  const auto backend = make_cpu_backend({.progress = &page->progress});
  backend->bind(program, layout.limits);
  load_dummy_weights(program, shard.weights, *backend, page->progress);
  backend->finish_loading();
  backend->allocate_pages(1);
  const TransportOptions options{
      .rank = program.rank, .deadline = ranks.deadline, .counters = &page->counters};
  const auto transport = make_ucx_transport(layout, options);
  transport->connect(ranks.swap_addresses(program.rank.value, transport->address()));
  std::unique_ptr<PeerLinks> peers;
  if (layout.peer_paths.any()) {
    peers = make_cpu_peer_links(layout, program, options);
    EXPECT_EQ(peers->map_inboxes(ranks.swap_addresses(program.rank.value, peers->address())), "");
  }

  Trace trace;
  TracedBackend traced(*backend, trace);
  TracedLinks links(*transport, peers.get(), trace);
  FaultInjector injector({.layout = layout}, program, page->progress);
  Executor executor(layout, program, traced, &links, &links, *page, injector);
  const Range ops = program.pass(pass);
  // Enough distinct tokens that every rank's experts get some; and then lane 1 is idle.
  for (const int32_t second_lane : {32, 0}) {
    const StepShape shape{.step = 1,
                          .shape_class = ShapeClass::kDecode,
                          .lanes = {{32, 32}, {second_lane, second_lane}},
                          .pass = pass};
    const int lane = layout.place_of(program.rank).lane;
    Batch batch = padding_batch(shape, lane);
    for (int row = 0; row < std::ssize(batch.tokens); ++row) batch.tokens[row] = 100 * lane + row;
    trace.clear();
    executor.launch(shape, batch);

    Trace expected;
    for (auto op = static_cast<int32_t>(ops.begin); op < ops.end; ++op) {
      const op::Any& body = program.ops[op].body;
      const bool communicates = group_of(body).valid() || std::holds_alternative<op::Finish>(body);
      // An idle lane may leave out compute, and nothing else.
      const bool ran = std::ranges::count(trace, op, &Trace::value_type::first) > 0;
      if (!batch.tokens.empty() || communicates || ran)
        expected.emplace_back(op, calls_of(program, body));
    }
    EXPECT_EQ(trace, expected) << "rank " << program.rank.value;
  }
  ranks.meet();
}

class EveryForm : public ::testing::TestWithParam<std::pair<ExchangeForm, int32_t>> {};

TEST_P(EveryForm, RanksExecuteAVerifiedPass) {
  const auto [form, nodes] = GetParam();
  const bool gathered = form == ExchangeForm::kGathered;
  const Model model(read_model_source("tests/reference/deepseek_v3"));
  ForkedRanks ranks({.nodes = nodes,
                     .lanes = 2,
                     .lane_width = 2,
                     .expert_sets = 4,
                     .exchange = gathered ? form : ExchangeForm::kCounted,
                     .rail_nodes = nodes,
                     .peer_paths = {.exchange_tokens = gathered ? 0 : 32},
                     .stage_layers = {{0, model.facts().layers}},
                     .limits = {16, 64, 32, 40, 32}});
  std::vector<Shard> shards;
  std::vector<Program> programs;
  for (RankId rank{0}; rank.value < ranks.layout.world_size(); ++rank.value) {
    programs.push_back(shards.emplace_back(model.build(ranks.layout, rank)).program);
  }
  ASSERT_FALSE(verify(ranks.layout, programs));
  const int32_t pass = form == ExchangeForm::kDeviceInitiated ? 1 : 0;
  const Range ops = programs[0].pass(pass);
  const auto in_form = [form = form](const Op& op) {
    return exchange_of(op.body) != nullptr && exchange_of(op.body)->form == form;
  };
  const auto first = programs[0].ops.begin();
  EXPECT_EQ(std::count_if(first + ops.begin, first + ops.end, in_form),
            2 * 3 * nodes);  // 3 MoE layers.
  ranks.run_unconnected([&](int rank) { run_rank(ranks, shards[rank], pass); });
}

INSTANTIATE_TEST_SUITE_P(Executor, EveryForm,
                         ::testing::Values(std::pair(ExchangeForm::kGathered, 1),
                                           std::pair(ExchangeForm::kCounted, 1),
                                           std::pair(ExchangeForm::kDeviceInitiated, 1),
                                           std::pair(ExchangeForm::kCounted, 2),
                                           std::pair(ExchangeForm::kDeviceInitiated, 2)));

}  // namespace
}  // namespace lockstep::test
