#include "router/rig.h"

namespace lockstep::router::simulation {
namespace {

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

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

}  // namespace
}  // namespace lockstep::router::simulation
