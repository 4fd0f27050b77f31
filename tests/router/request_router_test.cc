#include "router/request_router.h"

#include <gtest/gtest.h>

#include <deque>
#include <numeric>
#include <random>

#include "base/random.h"

namespace lockstep::router {
namespace {

using enum CellRole;
using enum CellState;
using LinkState = CellPool::LinkState;

constexpr int32_t kVocabulary = 1000;

Report report_of(CellState state, int64_t cache_tokens = 4096) {
  return {.status = {.state = state, .epoch = 1, .load = {.cache_tokens = cache_tokens}},
          .limits = {kVocabulary, 8192, cache_tokens}};
}

CellDescription description_of(CellRole role, CellState state = kReady) {
  return {.identity = {role, 7000, {{"the weights", "a"}}, {{"--page-size", "16"}}},
          .report = report_of(state)};
}

Request counting_from(Token first, int length = 64, int max_tokens = 8) {
  Request request{.prompt = std::vector<Token>(length), .max_tokens = max_tokens};
  std::iota(request.prompt.begin(), request.prompt.end(), first);
  return request;
}

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// A RequestRouter with all that it has said. The host of cell N is "cN".
class Rig : public RequestRouter::Actions {
 public:
  struct Sent : Submit {
    int cell = 0;
  };

  explicit Rig(const std::vector<CellRole>& roles, Policy policy = {}, bool greet = true)
      : router(addresses_of(roles), policy, *this) {
    for (int cell = 0; greet && cell < std::ssize(roles); ++cell) {
      router.on_link(cell, description_of(roles[cell]));
    }
    router.act();
  }

  RequestId submit(Request request, std::optional<std::string> grammar = {}) {
    router.submit({next_id_}, std::move(request), std::move(grammar));
    router.act();
    return {next_id_++};
  }

  int cell_for(Request request) {
    submit(std::move(request));
    return sent.back().cell;
  }

  void tell(int cell, FromCell message) {
    router.on_message(cell, std::move(message));
    router.act();
  }

  void answer(const Sent& request, Update update) {
    update.id = request.ticket;
    tell(request.cell, std::vector{std::move(update)});
  }

  void lose(int cell) {
    router.on_loss(cell, LinkState::kUnreachable, "it has gone");
    router.act();
  }

  void greet(int cell, const CellDescription& description) {
    router.on_link(cell, description);
    router.act();
  }

  // Links the cell too, and returns its index.
  int add(const std::string& host, CellRole role) {
    EXPECT_EQ(router.add_cell({{host, 80}, role}), "");
    const int cell = router.pool().find({host, 80}).value();
    greet(cell, description_of(role));
    return cell;
  }

  void remove(const std::string& host) {
    EXPECT_EQ(router.remove_cell({host, 80}), "");
    router.act();
  }

  void wait(double seconds) {
    router.pass_time(seconds, 0);
    router.act();
  }

  CellState state() const { return router.pool().state(); }
  RoutedCell cell(int index) const { return router.pool().cells().at(index); }

  void send(int cell, const ToCell& message) override {
    const ToCell copy = decode_to_cell(encode(message));
    if (const auto* submit = std::get_if<Submit>(&copy)) sent.push_back({*submit, cell});
    if (const auto* cancel = std::get_if<Cancel>(&copy)) cancelled.push_back(cancel->ticket);
    if (const auto* cells = std::get_if<PrefillCells>(&copy)) announced[cell] = cells->addresses;
  }
  void hang_up(int cell) override { hung_up.push_back(cell); }
  void deliver(RequestUpdate update) override { delivered.push_back(std::move(update)); }
  void say(log::Level /*level*/, const std::string& /*text*/) override {}

  std::deque<Sent> sent;
  std::vector<RequestId> cancelled;
  std::map<int, std::vector<std::string>> announced;  // The prefill cells, by decode cell.
  std::vector<int> hung_up;
  std::vector<RequestUpdate> delivered;
  RequestRouter router;

 private:
  static std::vector<CellAddress> addresses_of(const std::vector<CellRole>& roles) {
    std::vector<CellAddress> addresses;
    for (const CellRole role : roles) {
      addresses.push_back({{"c" + std::to_string(addresses.size()), 80}, role});
    }
    return addresses;
  }

  int64_t next_id_ = 0;
};

TEST(RequestRouter, APrefixAttractsRequestsUntilItsCellIsOverloaded) {
  Rig rig({kWhole, kWhole}, {.balance_difference = 2});
  for (int i = 0; i < 3; ++i) EXPECT_EQ(rig.cell_for(counting_from(0)), 0);
  EXPECT_EQ(rig.cell_for(counting_from(0)), 1);
}

TEST(RequestRouter, OnlyAWorthwhilePrefixWithTheSameSaltAttracts) {
  Request salted = counting_from(0);
  salted.cache_salt = "other";
  for (const Request& request : {counting_from(1), counting_from(0, 640), salted}) {
    Rig rig({kWhole, kWhole});
    EXPECT_EQ(rig.cell_for(counting_from(0)), 0);
    EXPECT_EQ(rig.cell_for(request), 1);
  }
}

TEST(RequestRouter, PrefixesAreForgottenOnAFlushOrARestart) {
  for (const bool flush : {false, true}) {
    Rig rig({kWhole, kWhole});
    EXPECT_EQ(rig.cell_for(counting_from(0)), 0);
    Report restarted = report_of(kReady);
    ++restarted.status.epoch;
    flush ? rig.router.flush_cache() : rig.tell(0, restarted);
    EXPECT_EQ(rig.cell_for(counting_from(0)), 1);
  }
}

TEST(RequestRouter, OtherClientsOfACellCountAsItsLoad) {
  Rig rig({kWhole, kWhole}, {.by_prefix = false});
  Report busy = report_of(kReady);
  busy.other_requests = 2;
  rig.tell(0, busy);
  for (const int cell : {1, 1, 0, 1}) EXPECT_EQ(rig.cell_for(counting_from(0)), cell);
}

TEST(PrefixMemory, KeepsTheLatestAndDropsTheOldest) {
  PrefixMemory memory;
  for (Token first = 0; first < 10; ++first) memory.add(prefix_hashes(counting_from(first)), 128);
  EXPECT_EQ(memory.known_tokens(prefix_hashes(counting_from(0))), 0);
  EXPECT_EQ(memory.known_tokens(prefix_hashes(counting_from(8))), 64);
  EXPECT_EQ(memory.known_tokens(prefix_hashes(counting_from(9, 200))), 64);
}

TEST(RequestRouter, ADecodeCellIsToldOfAPrefillCellThatCanTakeThePrompt) {
  Rig rig({kPrefill, kDecode});
  rig.tell(0, report_of(kReady, 100));
  EXPECT_EQ(rig.cell_for(counting_from(0, 64, 500)), 1);
  EXPECT_EQ(rig.sent.back().request.kv_source, "c0:7000");
  EXPECT_EQ(rig.cell(0).open_requests, 1);
  rig.answer(rig.sent.back(), {{.tokens = {{5}}}});
  EXPECT_EQ(rig.cell(0).open_requests, 0);

  Request scored = counting_from(0);
  scored.score_prompt_from = 1;
  for (const Request& request : {counting_from(0, 101), scored}) {
    rig.submit(request);
    EXPECT_EQ(rig.sent.back().request.kv_source, "");
  }
  rig.lose(0);
  rig.submit(counting_from(0));
  EXPECT_EQ(rig.sent.size(), 4);
  EXPECT_EQ(rig.sent.back().request.kv_source, "");
}

TEST(RequestRouter, TheSpareIsTheLeastLoadedOtherPrefillCellThatCanTakeThePrompt) {
  Rig rig({kPrefill, kPrefill, kPrefill, kDecode});
  Report busy = report_of(kReady);
  busy.other_requests = 5;
  rig.tell(1, busy);
  const auto spare = [&] {
    rig.submit(counting_from(0));
    EXPECT_EQ(rig.sent.back().request.kv_source, "c0:7000");
    return rig.sent.back().request.spare_kv_source;
  };
  EXPECT_EQ(spare(), "c2:7000");
  rig.tell(2, report_of(kReady, 32));
  EXPECT_EQ(spare(), "c1:7000");
  rig.lose(1);
  EXPECT_EQ(spare(), "");
}

TEST(RequestRouter, DecodeCellsAlwaysKnowWhichPrefillCellsAreLinked) {
  using Addresses = std::vector<std::string>;
  Rig rig({kPrefill, kPrefill, kDecode});
  EXPECT_EQ(rig.announced.size(), 1);
  EXPECT_EQ(rig.announced[2], (Addresses{"c0:7000", "c1:7000"}));
  rig.lose(0);
  EXPECT_EQ(rig.announced[2], Addresses{"c1:7000"});
  rig.lose(2);
  rig.announced.clear();
  rig.greet(2, description_of(kDecode));
  EXPECT_EQ(rig.announced[2], Addresses{"c1:7000"});
}

TEST(RequestRouter, ALostCellsRequestContinuesFromWhatWasDelivered) {
  Rig rig({kWhole, kWhole});
  Request request = counting_from(0);
  request.sampling = {.seed = 42, .frequency_penalty = 1, .top_logprobs = 0};
  request.score_prompt_from = 62;
  rig.submit(request, "the grammar");
  rig.answer(rig.sent[0],
             {{.prompt_scores = {{62}, {63}}, .tokens = {{7}, {8}}, .retractions = 1}});
  rig.lose(0);
  ASSERT_EQ(rig.sent.size(), 2);
  const Rig::Sent& again = rig.sent[1];
  EXPECT_EQ(again.cell, 1);
  EXPECT_EQ(again.request.earlier_output, (std::vector{7, 8}));
  EXPECT_EQ(again.request.score_prompt_from, 64);
  EXPECT_EQ(wire::encode(again.request.sampling), wire::encode(request.sampling));
  EXPECT_EQ(again.grammar, "the grammar");
  rig.answer(again, {{.finish = Finish::kLength, .cached_tokens = 48, .retractions = 2}});
  EXPECT_EQ(rig.delivered.back().retractions, 3);
  EXPECT_EQ(rig.delivered.back().cached_tokens, 0);
  EXPECT_EQ(rig.router.pool().status().incidents.at(0).kind, "cell_lost");
}

TEST(RequestRouter, ASilentCellIsGivenUpAndLaterTakenBack) {
  Rig rig({kWhole});
  rig.submit(counting_from(0));
  rig.wait(4);
  rig.tell(0, report_of(kReady));
  rig.wait(4);
  EXPECT_EQ(rig.state(), kReady);
  rig.wait(2);
  EXPECT_EQ(rig.hung_up, std::vector{0});
  EXPECT_EQ(rig.state(), kRecovering);
  rig.greet(0, description_of(kWhole));
  EXPECT_EQ(rig.state(), kReady);
  EXPECT_EQ(rig.sent.size(), 2);
  EXPECT_EQ(rig.router.pool().status().incidents.at(0).outcome, "resolved");
}

TEST(RequestRouter, ARequestFleesARestartOnlyOnce) {
  Rig rig({kWhole, kWhole, kWhole});
  rig.submit(counting_from(0));
  rig.tell(0, report_of(kRecovering));
  EXPECT_EQ(rig.cancelled, std::vector{rig.sent[0].ticket});
  rig.answer(rig.sent[0], {{.tokens = {{1}}}});
  EXPECT_TRUE(rig.delivered.empty());
  rig.tell(rig.sent.at(1).cell, report_of(kRecovering));
  EXPECT_EQ(rig.sent.size(), 2);
}

TEST(RequestRouter, ARequestStaysInACellThatDrainsOrIsTheOnlyOne) {
  Rig rig({kWhole, kWhole});
  rig.submit(counting_from(0));
  rig.tell(0, report_of(kDraining));
  EXPECT_EQ(rig.cell_for(counting_from(0)), 1);
  rig.tell(1, report_of(kStalled));
  EXPECT_EQ(rig.sent.size(), 2);
  EXPECT_TRUE(rig.cancelled.empty());
}

TEST(RequestRouter, AFullCellIsAskedAgainAfterItsNextReport) {
  Rig rig({kWhole}, {.max_replays = 0});
  rig.submit(counting_from(0));
  rig.answer(rig.sent[0], {{.finish = Finish::kFailed}, true});
  EXPECT_EQ(rig.sent.size(), 1);
  rig.tell(0, report_of(kReady));
  EXPECT_EQ(rig.sent.size(), 2);
  EXPECT_TRUE(rig.delivered.empty());
}

TEST(RequestRouter, ReplaysAndOutagesAreBounded) {
  Rig rig({kWhole, kWhole}, {.outage = 10, .max_replays = 1});
  rig.submit(counting_from(0));
  rig.lose(0);
  rig.lose(1);
  EXPECT_TRUE(holds(rig.delivered.at(0).error, "--max-replays"));
  rig.submit(counting_from(0));
  rig.wait(9);
  EXPECT_EQ(rig.delivered.size(), 1);
  rig.wait(2);
  EXPECT_EQ(rig.state(), kFailed);
  EXPECT_TRUE(holds(rig.delivered.at(1).error, "http://c1:80 is unreachable: it has gone"));
  rig.greet(1, description_of(kWhole));
  EXPECT_EQ(rig.state(), kReady);
}

TEST(RequestRouter, ARequestThatTurnsOutTooLongFailsAndHoldsUpNoOther) {
  Rig rig({kWhole}, {}, false);
  rig.greet(0, description_of(kWhole, kStarting));
  rig.submit(counting_from(0, 200));
  rig.submit(counting_from(0));
  EXPECT_TRUE(rig.sent.empty());
  rig.tell(0, report_of(kReady, 100));
  EXPECT_TRUE(holds(rig.delivered.at(0).error, "the KV cache holds 100 tokens"));
  EXPECT_EQ(rig.sent.size(), 1);
}

TEST(RequestRouter, AFleetStartsWhole) {
  Rig rig({kPrefill, kDecode}, {.await_all = true}, false);
  rig.greet(1, description_of(kDecode));
  rig.submit(counting_from(0));
  EXPECT_EQ(rig.state(), kStarting);
  rig.greet(0, description_of(kPrefill));
  EXPECT_EQ(rig.sent.at(0).request.kv_source, "c0:7000");
}

TEST(RequestRouter, TheFirstListedCellDecidesTheModelWhoeverAnswersFirst) {
  Rig rig({kWhole, kWhole}, {}, false);
  CellDescription other = description_of(kWhole);
  other.identity.model[0].value = "b";
  rig.greet(1, other);
  EXPECT_EQ(rig.state(), kStarting);
  rig.greet(0, description_of(kWhole));
  EXPECT_EQ(rig.cell(1).problem, "the weights is b on it and a on http://c0:80");
  rig.greet(1, other);
  EXPECT_EQ(rig.hung_up, (std::vector{1, 1}));
  EXPECT_EQ(rig.router.pool().status().incidents_total, 1);
}

TEST(RequestRouter, TheKvFormatMattersOnlyBetweenPrefillAndDecode) {
  for (const CellRole role : {kWhole, kPrefill}) {
    Rig rig({role, role == kWhole ? kWhole : kDecode});
    rig.lose(0);
    CellDescription other = description_of(role);
    other.identity.cache[0].value = "64";
    rig.greet(0, other);
    EXPECT_EQ(rig.cell(0).problem,
              role == kWhole ? "" : "--page-size is 64 on it and 16 on http://c1:80");
  }
}

TEST(RequestRouter, ACellThatInventsTokensIsDropped) {
  Rig rig({kWhole, kWhole});
  rig.submit(counting_from(0));
  rig.answer(rig.sent[0], {{.tokens = {{kVocabulary}}}});
  EXPECT_TRUE(rig.delivered.empty());
  EXPECT_EQ(rig.sent.at(1).cell, 1);
}

TEST(RequestRouter, TotalsOutliveACell) {
  Rig rig({kWhole, kWhole});
  Report report = report_of(kReady);
  report.status.load.reused_tokens = 32;
  rig.tell(0, report);
  rig.tell(1, report);
  rig.lose(0);
  const LoadStatus load = rig.router.pool().status().load;
  EXPECT_EQ(load.reused_tokens, 64);
  EXPECT_EQ(load.cache_tokens, 4096);
}

TEST(RequestRouter, ARemovedCellFinishesItsRequestsAndGetsNoMore) {
  Rig rig({kWhole});
  rig.submit(counting_from(0));
  EXPECT_EQ(rig.add("new", kWhole), 1);
  rig.remove("c0");
  EXPECT_EQ(rig.cell(0).state, "draining");
  EXPECT_EQ(rig.cell_for(counting_from(0)), 1);
  EXPECT_TRUE(rig.hung_up.empty());
  rig.answer(rig.sent[0], {{.finish = Finish::kLength}});
  EXPECT_EQ(rig.hung_up, std::vector{0});
  EXPECT_EQ(rig.router.pool().cells().size(), 1);
  EXPECT_EQ(rig.router.pool().status().incidents_total, 0);

  // The reference has gone, and still decides.
  EXPECT_EQ(rig.router.add_cell({{"other", 80}}), "");
  CellDescription other = description_of(kWhole);
  other.identity.model[0].value = "b";
  rig.greet(0, other);
  EXPECT_EQ(rig.cell(0).problem, "the weights is b on it and a on http://c0:80");
}

TEST(RequestRouter, RequestsLeaveARemovedCellAfterTheDrainButOnlyForOneThatFits) {
  Rig rig({kWhole}, {.silence = 100, .drain = 10, .max_replays = 0});
  rig.submit(counting_from(0));
  rig.submit(counting_from(0, 200));
  rig.answer(rig.sent[0], {{.tokens = {{7}}}});
  rig.tell(rig.add("small", kWhole), report_of(kStarting));
  rig.remove("c0");
  rig.wait(11);
  EXPECT_TRUE(rig.cancelled.empty());
  rig.tell(1, report_of(kReady, 100));
  EXPECT_EQ(rig.cancelled, std::vector{rig.sent[0].ticket});
  EXPECT_EQ(rig.sent.at(2).request.earlier_output, std::vector{7});
  EXPECT_EQ(rig.cell(0).open_requests, 1);
  EXPECT_EQ(rig.delivered.size(), 1);
}

TEST(RequestRouter, DecodeCellsMayUseARemovedPrefillCellUntilItHasDrained) {
  using Addresses = std::vector<std::string>;
  Rig rig({kPrefill, kDecode}, {.drain = 2});
  rig.submit(counting_from(0));
  rig.add("new", kPrefill);
  rig.remove("c0");
  rig.wait(1);
  EXPECT_EQ(rig.announced[1], (Addresses{"c0:7000", "new:7000"}));
  rig.submit(counting_from(0));
  EXPECT_EQ(rig.sent.back().request.kv_source, "new:7000");
  EXPECT_EQ(rig.sent.back().request.spare_kv_source, "");
  rig.wait(1);
  EXPECT_EQ(rig.announced[1], Addresses{"new:7000"});
  EXPECT_TRUE(rig.cancelled.empty());
}

// Cells die, stall, refuse, return and are replaced at random. A token is a function of its request
// and position, and a cell goes on with a request whether or not it has been cancelled.
class Storm {
 public:
  explicit Storm(uint64_t seed) : chance_(seed) {}

  void run() {
    for (int event = 0; event < 400; ++event) {
      disturb();
      add_successors();
    }
    for (int cell = 0; cell < kCells; ++cell) {
      if (rig_.router.pool()[cell].leaving) rig_.lose(cell);
      add_successors();
      up(cell) ? rig_.tell(cell, report_of(kReady))
               : rig_.greet(cell, description_of(kRoles[cell]));
    }
    while (!rig_.sent.empty()) work(0);
    check();
  }

 private:
  static constexpr int kCells = 4;
  static constexpr std::array kRoles = {kPrefill, kDecode, kDecode, kDecode};
  static constexpr int kLength = 20;
  static constexpr int kOutput = 6;

  static Token token_at(int64_t request, size_t position) {
    return static_cast<Token>(random_bits(request, position) % kVocabulary);
  }

  int below(size_t bound) { return static_cast<int>(chance_() % bound); }
  bool up(int cell) const { return rig_.router.pool()[cell].link_state == LinkState::kLinked; }

  void disturb() {
    const int cell = below(kCells);
    const int kind = below(20);
    if (kind == 19 && below(3) == 0) {
      rig_.remove(rig_.router.pool()[cell].address.endpoint.host);
      rig_.wait(below(2));
    } else if (kind < 2) {
      Request request = counting_from(below(3), kLength, kOutput);
      request.sampling.seed = requests_++;
      request.score_prompt_from = kLength - 3;
      rig_.submit(std::move(request));
    } else if (kind == 2 && !up(cell)) {
      rig_.greet(cell, description_of(kRoles[cell]));
    } else if (kind == 2) {
      std::erase_if(rig_.sent, [&](const Rig::Sent& sent) { return sent.cell == cell; });
      rig_.lose(cell);
    } else if (kind < 6 && up(cell)) {
      rig_.tell(cell, report_of(std::array{kReady, kReady, kStalled, kDraining}[below(4)]));
    } else if (kind == 6 && requests_ > 0 && below(3) == 0) {
      rig_.router.cancel({*cancelled_.insert(below(requests_)).first});
    } else if (!rig_.sent.empty()) {
      work(below(rig_.sent.size()), kind == 7);
    }
  }

  // Each takes the lowest vacant index.
  void add_successors() {
    for (int cell = 0; cell < kCells; ++cell) {
      if (rig_.router.pool()[cell].listed()) continue;
      std::erase_if(rig_.sent, [&](const Rig::Sent& sent) { return sent.cell == cell; });
      const CellAddress successor{{"c" + std::to_string(cell), 80}, kRoles[cell]};
      EXPECT_EQ(rig_.router.add_cell(successor), "");
    }
  }

  void work(int index, bool refuse = false) {
    Request& request = rig_.sent[index].request;
    Update update{.try_elsewhere = refuse};
    if (refuse) {
      update.finish = Finish::kFailed;
    } else if (int32_t& next = *request.score_prompt_from; next < kLength) {
      update.prompt_scores = {{next++}};
    } else {
      request.earlier_output.push_back(
          token_at(request.sampling.seed, request.earlier_output.size()));
      update.tokens = {{request.earlier_output.back()}};
      if (request.earlier_output.size() == kOutput) update.finish = Finish::kLength;
    }
    const Rig::Sent sent = rig_.sent[index];
    if (update.finish) rig_.sent.erase(rig_.sent.begin() + index);
    rig_.answer(sent, update);
  }

  void check() const {
    ASSERT_TRUE(rig_.router.idle());
    for (int cell = 0; cell < kCells; ++cell) EXPECT_EQ(rig_.cell(cell).open_requests, 0);
    LoadStatus load;
    rig_.router.count_requests(load);
    EXPECT_EQ(load.running, 0);
    for (int request = 0; request < requests_; ++request) check(request);
  }

  void check(int request) const {
    std::vector<Token> wanted = {kLength - 3, kLength - 2, kLength - 1};
    for (int i = 0; i < kOutput; ++i) wanted.push_back(token_at(request, i));
    std::vector<Token> got;
    std::optional<Finish> finish;
    for (const RequestUpdate& update : rig_.delivered) {
      if (update.id.value != request) continue;
      ASSERT_FALSE(finish);
      for (const ScoredToken& scored : update.prompt_scores) got.push_back(scored.token);
      for (const ScoredToken& scored : update.tokens) got.push_back(scored.token);
      finish = update.finish;
    }
    if (finish == Finish::kCancelled && cancelled_.contains(request)) {
      wanted.resize(got.size());
    } else {
      EXPECT_EQ(finish, Finish::kLength);
    }
    EXPECT_EQ(got, wanted);
  }

  std::mt19937_64 chance_;
  Rig rig_{{kRoles.begin(), kRoles.end()},
           {.silence = 1000, .outage = 1000, .drain = 1, .max_replays = 1000}};
  int requests_ = 0;
  std::set<int> cancelled_;
};

TEST(RequestRouter, NothingIsRepeatedOrLostWhateverTheCellsDo) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Storm(seed).run();
  }
}

}  // namespace
}  // namespace lockstep::router
