#include "program/verifier.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "model/model.h"

namespace lockstep {
namespace {

struct Widths {
  int stages;
  int lanes;
  int lane_width;
  int expert_sets;
  ExpertExchange exchange = ExpertExchange::kGather;
};

struct Cell {
  Layout layout;
  std::vector<Program> programs;
};

Cell build_cell(const Model& model, Widths widths) {
  Cell cell{
      .layout = {
          .lanes = widths.lanes,
          .lane_width = widths.lane_width,
          .expert_sets = widths.expert_sets,
          .exchange = widths.exchange,
          .limits = {
              .context_length = 64, .max_running = 4, .max_step_tokens = 16, .max_samples = 8}}};
  Layout& layout = cell.layout;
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
    if (std::holds_alternative<op::Start>(program.ops[index].body)) starts.push_back(index);
  }
  return starts;
}

// Changes the Start at `index`; `next` is the following one, or -1. False if it cannot apply.
using Mutation = std::function<bool(Program&, int32_t index, int32_t next)>;

bool names(const Violation& violation, const std::string& part) {
  return violation.message.find(part) != std::string::npos;
}

// Calls `check` with the verdict on every mutant and the names of the ops involved.
void for_each_mutant(const Mutation& mutate,
                     const std::function<void(const Violation&, const std::string& op)>& check) {
  constexpr auto kCounted = ExpertExchange::kAllToAll;
  const Model model = small_model("deepseek_v3");
  int mutants = 0;
  for (const Widths widths :
       {Widths{1, 1, 3, 1}, Widths{1, 4, 1, 4}, Widths{1, 2, 2, 4, kCounted}, Widths{3, 1, 1, 1},
        Widths{2, 2, 2, 2}, Widths{2, 2, 1, 2, kCounted}}) {
    Cell cell = build_cell(model, widths);
    for (Program& program : cell.programs) {
      const Program original = program;
      const std::vector<int32_t> starts = starts_of(original);
      for (size_t i = 0; i < starts.size(); ++i, program = original) {
        if (!mutate(program, starts[i], i + 1 < starts.size() ? starts[i + 1] : -1)) continue;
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
  EXPECT_GT(mutants, 200);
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
    auto& start = std::get<op::Start>(program.ops[index].body);
    Buffer wider = program[start.in];
    ++wider.cols;
    const bool in_place = start.in == start.out;
    start.in = program.add(wider);
    if (in_place) start.out = start.in;
    return true;
  };
  for_each_mutant(widen, expect_two_ranks_and_the_op);
}

TEST(Verifier, RejectsABufferThatTheLargestStepWouldOverrun) {
  Cell cell = build_cell(small_model("deepseek_v3"), {1, 2, 1, 2, ExpertExchange::kAllToAll});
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
      if (experts == 3 && widths.expert_sets > 1) widths.exchange = ExpertExchange::kAllToAll;
      const Cell cell = build_cell(model, widths);
      const std::optional<Violation> violation = verify(cell.layout, cell.programs);
      EXPECT_FALSE(violation) << name << ", layout " << code << ": " << violation->message;
    }
  }
}

}  // namespace
}  // namespace lockstep
