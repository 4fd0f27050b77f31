#include "program/verifier.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "model/model.h"
#include "program/exchange.h"

namespace lockstep {
namespace {

constexpr auto kCounted = ExchangeForm::kCounted;

struct Widths {
  int stages;
  int lanes;
  int lane_width;
  int expert_sets;
  ExchangeForm exchange = ExchangeForm::kGathered;
  PeerPaths peer_paths;
  int rail_nodes = 1;
  int overlap_tokens = 0;
  Balancing balancing;
};

// Two nodes of two ranks, with a pass of every kind.
constexpr Widths kAcrossNodes{1, 4, 1, 4, kCounted, {0, 4}, 2, 2, {20, 10, 1}};

struct Cell {
  Layout layout;
  std::vector<Program> programs;
};

Cell build_cell(const Model& model, Widths widths, Speculation speculation = {}) {
  Cell cell{
      .layout = {
          .nodes = widths.rail_nodes,
          .lanes = widths.lanes,
          .lane_width = widths.lane_width,
          .expert_sets = widths.expert_sets,
          .exchange = widths.exchange,
          .rail_nodes = widths.rail_nodes,
          .peer_paths = widths.peer_paths,
          .balancing = widths.balancing,
          .overlap_tokens = widths.overlap_tokens,
          .limits = {
              .context_length = 64, .max_running = 4, .max_step_tokens = 16, .max_samples = 8}}};
  Layout& layout = cell.layout;
  layout.speculation = speculation;
  for (int stage = 0; stage < widths.stages; ++stage) {
    layout.stage_layers.push_back(split(model.facts().layers, widths.stages, stage));
  }
  layout.groups = make_groups(layout);
  for (RankId rank{0}; rank.value < layout.world_size(); ++rank.value) {
    cell.programs.push_back(model.build(layout, rank).program);
  }
  return cell;
}

Model small_model(const std::string& name) {
  return Model(read_model_source("tests/reference/" + name));
}

std::vector<int32_t> starts_of(const Program& program) {
  std::vector<int32_t> starts;
  for (int32_t index = 0; index < std::ssize(program.ops); ++index) {
    if (group_of(program.ops[index].body).valid()) starts.push_back(index);
  }
  return starts;
}

// Changes the op at `index`; `next` begins the following communication of its pass, or is -1.
// False if it cannot apply.
using Mutation = std::function<bool(Program&, int32_t index, int32_t next)>;

bool names(const Violation& violation, const std::string& part) {
  return violation.message.find(part) != std::string::npos;
}

// Calls `check` with the verdict on every mutant and the names of the ops involved.
void for_each_mutant(const Mutation& mutate,
                     const std::function<void(const Violation&, const std::string& op)>& check,
                     int least = 200) {
  const Model model = small_model("deepseek_v3");
  int mutants = 0;
  for (const Widths widths : {Widths{1, 1, 3, 1}, Widths{1, 4, 1, 4}, Widths{1, 2, 2, 4, kCounted},
                              Widths{3, 1, 1, 1}, Widths{2, 2, 2, 2}, Widths{2, 2, 1, 2, kCounted},
                              Widths{1, 2, 2, 4, kCounted, {8, 4}}, kAcrossNodes}) {
    Cell cell = build_cell(model, widths);
    for (Program& program : cell.programs) {
      const Program original = program;
      const std::vector<int32_t> starts = starts_of(original);
      for (size_t i = 0; i < starts.size(); ++i, program = original) {
        const bool has_next =
            i + 1 < starts.size() && original.pass_of(starts[i + 1]) == original.pass_of(starts[i]);
        if (!mutate(program, starts[i], has_next ? starts[i + 1] : -1)) continue;
        ++mutants;
        const std::string& op = original.ops[starts[i]].name;
        const std::optional<Violation> violation = verify(cell.layout, cell.programs);
        ASSERT_TRUE(violation) << op << " on rank " << program.rank.value;
        SCOPED_TRACE(fmt::format("{} on rank {}: {}", op, program.rank.value, violation->message));
        EXPECT_EQ(std::ranges::count(violation->ranks, program.rank), 1);
        for (const RankId rank : violation->ranks) {
          EXPECT_TRUE(names(*violation, fmt::format("rank {} ", rank.value)));
        }
        check(*violation, op);
      }
    }
  }
  EXPECT_GT(mutants, least);
}

void expect_two_ranks_and_the_op(const Violation& violation, const std::string& op) {
  EXPECT_GE(violation.ranks.size(), 2U);
  EXPECT_TRUE(names(violation, op));
}

TEST(Verifier, RejectsEveryDroppedOp) {
  const auto drop = [](Program& program, int32_t index, int32_t /*next*/) {
    std::vector<Op> kept;
    std::vector<int32_t> new_index;
    for (Op& op : program.ops) {
      auto* finish = std::get_if<op::Finish>(&op.body);
      const bool dropped = std::ssize(new_index) == index || (finish && finish->start == index);
      new_index.push_back(static_cast<int32_t>(kept.size()));
      if (finish != nullptr) finish->start = new_index[finish->start];
      if (!dropped) kept.push_back(op);
    }
    program.ops = kept;
    for (int32_t& first : program.pass_starts) first = new_index[first];
    return true;
  };
  for_each_mutant(drop, expect_two_ranks_and_the_op);
}

TEST(Verifier, RejectsEverySwappedPair) {
  const auto swap = [](Program& program, int32_t index, int32_t next) {
    if (next >= 0) std::swap(program.ops[index], program.ops[next]);
    return next >= 0;
  };
  for_each_mutant(swap, expect_two_ranks_and_the_op);
}

TEST(Verifier, RejectsEveryResizedOp) {
  const auto widen = [](Program& program, int32_t index, int32_t /*next*/) {
    op::Any& body = program.ops[index].body;
    auto* start = std::get_if<op::Start>(&body);
    auto* dispatch = std::get_if<op::Dispatch>(&body);
    BufferId& in = start      ? start->in
                   : dispatch ? dispatch->in.values
                              : std::get<op::Combine>(body).in;
    Buffer wider = program[in];
    ++wider.cols;
    const bool in_place = start != nullptr && in == start->out;
    in = program.add(wider);
    if (in_place) start->out = in;
    return true;
  };
  for_each_mutant(widen, expect_two_ranks_and_the_op);
}

op::Exchange* exchange_in(op::Any& body) {
  return const_cast<op::Exchange*>(exchange_of(body));
}

TEST(Verifier, RejectsARankWithAnotherFormCapacityOrCountOfExperts) {
  const auto change = [](Program& program, int32_t index, int32_t /*next*/) {
    op::Exchange* exchange = exchange_in(program.ops[index].body);
    if (exchange == nullptr) return false;
    const int kind = (index + program.rank.value) % 3;
    if (kind == 0) ++exchange->capacity;
    if (kind == 1) ++exchange->expert_count;
    if (kind == 2) exchange->form = exchange->form == kCounted ? ExchangeForm::kGathered : kCounted;
    return true;
  };
  for_each_mutant(change, expect_two_ranks_and_the_op, 100);
}

// What the verifier says once `change` has been made to every op of every rank, so that all agree.
std::string verdict_on(Cell cell, const std::function<void(op::Any&)>& change) {
  for (Program& program : cell.programs) {
    for (Op& op : program.ops) change(op.body);
  }
  return verify(cell.layout, cell.programs).value_or(Violation{}).message;
}

TEST(Verifier, RejectsAnExchangeThatAllRanksGetWrongAlike) {
  const Model model = small_model("deepseek_v3");
  const auto has = [](const std::string& text, const char* part) {
    return text.find(part) != std::string::npos;
  };
  for (const auto form : {ExchangeForm::kGathered, kCounted, ExchangeForm::kDeviceInitiated}) {
    SCOPED_TRACE(name_of(form));
    const Cell cell =
        build_cell(model, form == ExchangeForm::kGathered ? Widths{1, 2, 1, 2}
                                                          : Widths{1, 2, 1, 2, kCounted, {0, 4}});
    const auto resize = [&](int32_t of_dispatch, int32_t of_combine) {
      return verdict_on(cell, [&](op::Any& body) {
        op::Exchange* exchange = exchange_in(body);
        if (exchange == nullptr || exchange->form != form) return;
        exchange->capacity += std::holds_alternative<op::Dispatch>(body) ? of_dispatch : of_combine;
      });
    };
    EXPECT_EQ(resize(0, 0), "");
    EXPECT_PRED2(has, resize(-1, -1), "layers.1.moe.dispatch has a capacity of");
    EXPECT_PRED2(has, resize(0, 1), "layers.1.moe.combine follows no finished dispatch");
  }
  Cell cell = build_cell(model, {1, 2, 1, 2, kCounted, {0, 4}});
  const auto keep = [](op::Any&) {};
  cell.layout.graph_buckets = {4};
  EXPECT_EQ(verdict_on(cell, keep), "");
  cell.layout.nodes = 2;
  EXPECT_PRED2(has, verdict_on(cell, keep), "peer memory in a group that spans nodes");
  cell.layout.graph_buckets = {5};
  EXPECT_PRED2(has, verdict_on(cell, keep), "cannot do inside a graph");
  cell.layout.peer_paths = {};
  EXPECT_PRED2(has, verdict_on(cell, keep), "has 2 passes for the layout's 1");
}

TEST(Verifier, RejectsHazardsBetweenMicroBatches) {
  const Cell sound = build_cell(small_model("deepseek_v3"), kAcrossNodes);
  ASSERT_FALSE(verify(sound.layout, sound.programs));
  // Gives one op of the second micro-batch, and any Finish of it, to another.
  const auto verdict = [&](const char* name, MicroBatch part) {
    Cell cell = sound;
    for (Program& program : cell.programs) {
      for (Op& op : program.ops) {
        if (op.micro_batch == MicroBatch::kSecond && op.name == name) op.micro_batch = part;
      }
    }
    return verify(cell.layout, cell.programs).value_or(Violation{});
  };
  EXPECT_TRUE(names(verdict("layers.1.moe.rail.pack", MicroBatch::kFirst),
                    "while layers.1.moe.dispatch still has it"));
  EXPECT_TRUE(names(verdict("layers.1.moe.rail.pack", MicroBatch::kWhole),
                    "while layers.1.moe.dispatch still has it"));
  EXPECT_TRUE(
      names(verdict("layers.1.moe.route", MicroBatch::kFirst), "before anything has written it"));
  EXPECT_TRUE(
      names(verdict("layers.2.moe.node.combine", MicroBatch::kFirst), "layers.2.moe.node.combine"));

  Cell cell = sound;
  for (Program& program : cell.programs) program.ops[1].micro_batch = MicroBatch::kFirst;
  EXPECT_TRUE(
      names(verify(cell.layout, cell.programs).value_or(Violation{}), "in a pass without any"));
}

TEST(Verifier, ChecksThatAStepCanStopBeforeAnyDraftRound) {
  const Cell sound = build_cell(small_model("mtp/trained"), kAcrossNodes, {DraftMethod::kMtp, 3});
  ASSERT_FALSE(verify(sound.layout, sound.programs));
  // Moves the ops of the second round, up to its first Dispatch and so many more, into the first.
  const auto verdict = [&](int beyond, size_t ranks) {
    Cell cell = sound;
    for (Program& program : std::span(cell.programs).first(ranks)) {
      const auto first = std::ranges::find(program.ops, 2, &Op::round);
      const auto dispatch = std::find_if(
          first, program.ops.end(), [](const Op& op) { return exchange_of(op.body) != nullptr; });
      std::for_each(first, dispatch + 1 + beyond, [](Op& op) { op.round = 1; });
    }
    return verify(cell.layout, cell.programs).value_or(Violation{});
  };
  EXPECT_TRUE(names(verdict(0, 1), "layers.3.moe.dispatch [draft 1]"));
  EXPECT_TRUE(names(verdict(0, 4), "begins a draft round before layers.3.moe.dispatch has ended"));
  EXPECT_TRUE(names(verdict(2, 4), "begins a draft round before layers.3.moe.dispatch has ended"));

  Cell cell = sound;
  for (Program& program : cell.programs) program.ops[program.pass(0).end - 1].round = 2;
  EXPECT_TRUE(
      names(verify(cell.layout, cell.programs).value_or(Violation{}), "a later draft round"));
}

TEST(PointToPoint, EveryPairOfAnAllToAllAndNoneOfAGatheredExchange) {
  using enum op::Pattern;
  using Patterns = std::set<std::pair<GroupId, op::Pattern>>;
  const Model model = small_model("deepseek_v3");
  EXPECT_EQ(point_to_point_patterns(build_cell(model, {1, 4, 1, 4}).programs[0]), Patterns{});
  const Cell cell = build_cell(model, {2, 2, 2, 4, kCounted});
  const Layout& layout = cell.layout;
  EXPECT_EQ(point_to_point_patterns(cell.programs[4]),
            (Patterns{{layout.link_to_next_stage({0}), kTransfer},
                      {layout.stage_group({1}), kCounts},
                      {layout.lane_group({1}), kGather}}));
}

TEST(Verifier, RejectsABufferThatTheLargestStepWouldOverrun) {
  Cell cell = build_cell(small_model("deepseek_v3"), {1, 2, 1, 2, kCounted, {0, 4}});
  for (Buffer& buffer : cell.programs[1].buffers) {
    if (buffer.rows == Rows::kFixed) continue;
    buffer.capacity /= 4;
    const std::optional<Violation> violation = verify(cell.layout, cell.programs);
    EXPECT_TRUE(violation && names(*violation, buffer.name)) << buffer.name;
    buffer.capacity = buffer.capacity * 4 + 3;
  }
}

TEST(Verifier, RaisesNoFalseAlarm) {
  for (const char* name : {"deepseek_v2_lite", "deepseek_v3", "llama", "qwen3_moe", "granitemoe"}) {
    const Model model = small_model(name);
    for (int code = 0; code < 3 * 3 * 3 * 4; ++code) {
      Widths widths{1 + code % 3, 1 + code / 3 % 3, 1 + code / 9 % 3, 1};
      const int experts = model.facts().experts > 0 ? code / 27 : 0;
      widths.expert_sets = experts == 0 ? 1 : widths.lanes * (experts == 1 ? 1 : widths.lane_width);
      if (experts == 3 && widths.expert_sets > 1) widths.exchange = kCounted;
      const bool peers =
          widths.exchange == kCounted && widths.lanes * widths.lane_width <= kMostPeers;
      if (peers) widths.peer_paths = {widths.lane_width > 1 ? 8 : 0, 2 * widths.lane_width};
      const Cell cell = build_cell(model, widths);
      const std::optional<Violation> violation = verify(cell.layout, cell.programs);
      EXPECT_FALSE(violation) << name << ", layout " << code << ": " << violation->message;
    }
  }
}

}  // namespace
}  // namespace lockstep
