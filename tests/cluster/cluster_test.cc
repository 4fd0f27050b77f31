#include <gtest/gtest.h>

#include "cluster/facts.h"
#include "cluster/startup.h"
#include "program/diagnosis.h"
#include "support/errors.h"

namespace lockstep {
namespace {

using Cause = Diagnosis::Cause;
using Ranks = std::vector<RankId>;

// Four ranks in one group, each of which computes and then sums, twice.
class DiagnosisTest : public ::testing::Test {
 protected:
  static constexpr int32_t kStart = 1;
  static constexpr int32_t kFinish = 2;
  static constexpr int32_t kSecond = 3;

  DiagnosisTest() {
    layout_.groups = make_groups(layout_);
    for (RankId rank{0}; rank.value < 4; ++rank.value) {
      Program& program = programs_.emplace_back(Program{rank});
      for (const char* name : {"first", "second"}) {
        program.add("compute", op::Zero{});
        program.communicate(name, op::Start{.group = {0}});
      }
      ranks_.push_back({{.activity = Activity::kAwaitingPeers, .step = 1, .op = kFinish}, true});
    }
  }

  CellSnapshot snapshot(Phase phase = Phase::kReady) const {
    return {layout_, programs_, ranks_, phase};
  }

  Layout layout_{.lane_width = 4, .stage_layers = {{0, 1}}};
  std::vector<Program> programs_;
  std::vector<RankSnapshot> ranks_;
};

TEST_F(DiagnosisTest, AGpuWaitsAtItsStartAndHasLeftAtItsFinish) {
  layout_.device = Device::kCuda;
  for (RankSnapshot& seen : ranks_) seen.position.op = kSecond + kStart;
  ranks_[2].position.op = kFinish;
  EXPECT_EQ(diagnose(snapshot()).cause, Cause::kStuck);
  EXPECT_EQ(diagnose(snapshot()).culprits, Ranks{{2}});
  ASSERT_EQ(find_waits(snapshot()).size(), 3);
  EXPECT_EQ(find_waits(snapshot())[0].on, Ranks{{2}});

  ranks_[2].position.op = kSecond + kStart;
  EXPECT_EQ(diagnose(snapshot()).cause, Cause::kCollective);
  EXPECT_EQ(diagnose(snapshot()).culprits.size(), 4);
}

TEST_F(DiagnosisTest, ALostMessageIsFoundWhenTheCountersWrap) {
  ranks_[1].position.messages = {{.peer = {3}, .expected = 0, .received = UINT32_MAX}};
  ranks_[3].position.messages = {{.peer = {1}, .sent = 0, .taken = 0, .expected = 1}};
  const Diagnosis diagnosis = diagnose(snapshot());
  ASSERT_EQ(diagnosis.lost.size(), 1);
  EXPECT_EQ(diagnosis.lost[0].from, RankId{3});
  EXPECT_EQ(diagnosis.lost[0].to, RankId{1});
  EXPECT_EQ(diagnosis.culprits, (Ranks{{1}, {3}}));
}

TEST_F(DiagnosisTest, ARankThatNobodyHearsIsAloneAtFault) {
  for (const int32_t rank : {0, 1, 3}) {
    ranks_[rank].position.messages = {{.peer = {2}, .expected = 1}};
    ranks_[2].position.messages.push_back({.peer = {rank}, .sent = 1, .taken = 1});
  }
  EXPECT_EQ(diagnose(snapshot()).culprits, Ranks{{2}});
}

TEST_F(DiagnosisTest, TheMinorityOfARehearsalIsNamed) {
  for (RankSnapshot& seen : ranks_) seen.calls = {{{0}, "first", 1, 0}, {{0}, "first", 2, 64}};
  ranks_[3].calls.pop_back();  // It is merely late.
  EXPECT_FALSE(find_mismatch(snapshot(Phase::kRehearse)));

  ranks_[3].owes = false;
  EXPECT_EQ(find_mismatch(snapshot(Phase::kRehearse))->culprits, Ranks{{3}});
  EXPECT_EQ(find_mismatch(snapshot(Phase::kRehearse))->mismatch.odd, nullptr);

  ranks_[3].calls = ranks_[2].calls;
  ranks_[0].calls[1].bytes = 32;
  EXPECT_EQ(find_mismatch(snapshot(Phase::kRehearse))->culprits, Ranks{{0}});
}

TEST_F(DiagnosisTest, AnAllToAllIsComparedPairByPair) {
  for (int64_t rank = 0; rank < 4; ++rank) {
    ranks_[rank].calls = {{{0}, "first", 3, 0, std::vector(4, rank + 1), {1, 2, 3, 4}}};
  }
  EXPECT_FALSE(find_mismatch(snapshot(Phase::kRehearse)));
  ranks_[1].calls[0].bytes_to = {9, 9, 9, 9};
  EXPECT_EQ(find_mismatch(snapshot(Phase::kRehearse))->culprits, Ranks{{1}});
}

TEST_F(DiagnosisTest, NodesOnOneMachineShareItsGpusOnlyIfAsked) {
  const auto verify = [&](int gpus, bool share_gpus) {
    Startup startup(layout_, programs_, {}, share_gpus);
    std::optional<BeginPhase> next;
    for (RankId rank{0}; rank.value < 4; ++rank.value) {
      next = startup.on_done(rank, {.phase = Phase::kVerify,
                                    .gpu = std::to_string(rank.value % gpus),
                                    .device = {.total_bytes = 1 << 20, .free_bytes = 1 << 20}});
    }
    return next.value();
  };
  EXPECT_FALSE(verify(4, false).shared_gpus);
  EXPECT_FALSE(verify(4, true).shared_gpus);
  EXPECT_TRUE(verify(2, true).shared_gpus);
  EXPECT_TRUE(test::fails_with([&] { verify(2, false); }, {"rank 0", "rank 2", "--share-gpus"}));
}

TEST(Startup, AllRanksUseFp4TensorCoresOrNoneDoes) {
  // Only the second stage has a product that would.
  const auto verify = [](const std::string& obstacle, bool deterministic = false) {
    const Layout layout{.device = Device::kCuda,
                        .stage_layers = {{0, 1}, {1, 2}},
                        .limits = {.context_length = 16, .max_running = 1}};
    std::vector<Program> programs = {{{0}}, {.rank = {1}, .deterministic = deterministic}};
    for (Program& program : programs) program.add({.storage = Storage::kPlane, .cols = 2});
    Buffer weight{.storage = Storage::kWeight, .capacity = 128, .cols = 8192, .format = kNvfp4};
    weight.format.input_element = Element::kE2M1;
    const BufferId rows = programs[1].add({.dtype = DType::kBF16, .capacity = 16384, .cols = 8192});
    programs[1].add("product", op::Linear{rows, programs[1].add(weight), rows});
    Startup startup(layout, programs, {});
    const DeviceReport device{.name = "B200", .total_bytes = 1LL << 36, .free_bytes = 1LL << 36};
    startup.on_done({1}, {.phase = Phase::kVerify, .device = device, .fp4_obstacle = obstacle});
    BeginPhase next = startup.on_done({0}, {.phase = Phase::kVerify, .device = device}).value();
    EXPECT_EQ(startup.layout().native_fp4, next.native_fp4);
    return next;
  };
  EXPECT_TRUE(verify("").native_fp4);
  EXPECT_FALSE(verify("", /*deterministic=*/true).native_fp4);
  EXPECT_FALSE(verify("it is wrong").native_fp4);
  EXPECT_EQ(verify("it is wrong").fp4_obstacle, "on rank 1 (B200), it is wrong");
}

TEST(Startup, EveryStageGetsThePoolThatTheFullestCanHold) {
  constexpr int64_t kLayerPage = 16 * 4;
  const Layout layout{.stage_layers = {{0, 3}, {3, 5}},
                      .limits = {.context_length = 1000, .max_running = 1}};
  std::vector<Program> programs = {{{0}}, {{1}}};
  programs[0].add({.storage = Storage::kPlane, .cols = 3});
  programs[1].add({.storage = Storage::kPlane, .cols = 2});
  const std::array free = {kLayerPage * 3 * 28, kLayerPage * 2 * 40};
  Startup startup(layout, programs, {});
  std::optional<BeginPhase> next;
  while (startup.phase() != Phase::kCapture) {
    const Phase phase = startup.phase();
    for (const int32_t rank : {0, 1}) {
      const DeviceReport device{.total_bytes = 1 << 20, .free_bytes = free.at(rank)};
      next = startup.on_done({rank}, {.phase = phase, .device = device});
    }
  }
  EXPECT_EQ(next.value().pools.pages, 28);
}

TEST(Facts, AFollowerInheritsWhatItLeavesOutAndMayAddNothing) {
  const std::vector<NamedSetting> leaders = {{"--tp", "2"}, {"tokenizer", ""}};
  EXPECT_FALSE(find_conflict(leaders, std::vector<NamedSetting>{{"tokenizer", "ab"}}, "node 1"));
  EXPECT_EQ(
      find_conflict(leaders, std::vector<NamedSetting>{{"--pp", "4"}}, "node 1"),
      "the nodes disagree on --pp: it is not set on node 0 and 4 on node 1; make them the same");
}

}  // namespace
}  // namespace lockstep
