#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "program/verifier.h"

namespace lockstep {
namespace {

// What a Start moves, as a formula over StepShapes. Members agree if theirs are equal.
struct Signature {
  std::string_view name;
  op::Pattern pattern;
  DType dtype;
  Rows rows;
  int64_t detail;  // The number of fixed rows, or the lane whose rows are meant, or -1.
  int64_t cols;

  bool operator==(const Signature&) const = default;

  std::string describe() const {
    constexpr std::array kPatterns = {"all-reduce",         "broadcast",  "gather",
                                      "transfer",           "all-gather", "reduce-scatter",
                                      "exchange of counts", "dispatch",   "return"};
    constexpr std::array kRows = {"rows",         "tokens",    "samples",
                                  "stage tokens", "sent rows", "received rows"};
    std::string count = kRows.at(static_cast<size_t>(rows));
    if (rows == Rows::kFixed) {
      count = fmt::format("{} {}", detail, count);
    } else if (detail >= 0) {
      count = fmt::format("lane {}'s {}", detail, count);
    }
    return fmt::format("{} ({} of {} x {} {})", name, kPatterns.at(static_cast<size_t>(pattern)),
                       count, cols, name_of(dtype));
  }
};

Signature signature_of(const Layout& layout, const Program& program, int32_t index) {
  const auto& start = std::get<op::Start>(program.ops[index].body);
  const Buffer& in = program[start.in];
  int64_t detail = -1;
  if (in.rows == Rows::kFixed) {
    detail = in.capacity;
  } else if ((in.rows == Rows::kTokens || in.rows == Rows::kSamples) &&
             !op::moves_shares(start.pattern)) {
    detail = layout.place_of(program.rank).lane;
  }
  return {program.ops[index].name, start.pattern, in.dtype, in.rows, detail, in.cols};
}

// Whether `out` has room for exactly what arrives.
bool output_fits(const Layout& layout, const Program& program, const op::Start& start) {
  const Group& group = layout.groups[start.group.value];
  const bool gather = start.pattern == op::Pattern::kGather;
  if (gather && group.members.front() != program.rank) return true;
  if (!gather && !op::moves_shares(start.pattern) && !op::is_all_to_all(start.pattern))
    return start.out == start.in;
  if (!start.out.valid()) return false;
  const Buffer& in = program[start.in];
  const Buffer& out = program[start.out];
  if (in.dtype != out.dtype || out.cols != in.cols * (gather ? group.size() : 1)) return false;
  if (gather) return in.rows == out.rows;
  if (start.pattern == op::Pattern::kCounts)
    return in.cols == group.size() && in.dtype == DType::kI32;
  if (start.pattern == op::Pattern::kDispatch)
    return in.rows == Rows::kSent && out.rows == Rows::kReceived;
  if (start.pattern == op::Pattern::kReturn)
    return in.rows == Rows::kReceived && out.rows == Rows::kSent;
  const bool gathers = start.pattern == op::Pattern::kAllGather;
  const Rows whole = group.size() > layout.lane_width ? Rows::kStageTokens : Rows::kTokens;
  return (gathers ? in : out).rows == Rows::kTokens && (gathers ? out : in).rows == whole;
}

// The indices of one rank's Starts on one group.
std::vector<int32_t> starts_on(const Program& program, GroupId group) {
  std::vector<int32_t> starts;
  for (int32_t index = 0; index < std::ssize(program.ops); ++index) {
    const auto* start = std::get_if<op::Start>(&program.ops[index].body);
    if (start != nullptr && start->group == group) starts.push_back(index);
  }
  return starts;
}

std::optional<Violation> compare_members(const Layout& layout, std::span<const Program> programs,
                                         GroupId id) {
  const Group& group = layout.groups[id.value];
  const Program& first = programs[group.members.front().value];
  const std::vector<int32_t> expected = starts_on(first, id);
  for (const RankId member : group.members) {
    const Program& program = programs[member.value];
    const std::vector<int32_t> starts = starts_on(program, id);
    for (size_t i = 0; i < std::max(expected.size(), starts.size()); ++i) {
      const auto nth = [&](const Program& of, const std::vector<int32_t>& list) {
        return i < list.size() ? std::optional(signature_of(layout, of, list[i])) : std::nullopt;
      };
      const auto theirs = nth(first, expected);
      const auto ours = nth(program, starts);
      if (ours != theirs) {
        return Violation{
            {first.rank, member},
            fmt::format("on the group for {}, rank {} starts {} where rank {} starts {}",
                        group.purpose, first.rank.value, theirs ? theirs->describe() : "nothing",
                        member.value, ours ? ours->describe() : "nothing")};
      }
    }
  }
  return {};
}

std::vector<const Op*> starts_of(const Program& program) {
  std::vector<const Op*> starts;
  for (const Op& op : program.ops) {
    if (std::holds_alternative<op::Start>(op.body)) starts.push_back(&op);
  }
  return starts;
}

// Ops of different groups can change places without a deadlock, and then move stale data.
std::optional<Violation> compare_with_stage(const Layout& layout, std::span<const Program> programs,
                                            const Program& program) {
  const RankId first = layout.rank_at({.stage = layout.place_of(program.rank).stage});
  const std::vector<const Op*> expected = starts_of(programs[first.value]);
  const std::vector<const Op*> starts = starts_of(program);
  const auto [theirs, ours] = std::ranges::mismatch(expected, starts, {}, &Op::name, &Op::name);
  if (theirs == expected.end() && ours == starts.end()) return {};
  return Violation{
      {first, program.rank},
      fmt::format("in one stage, rank {} starts {} where rank {} starts {}", first.value,
                  theirs == expected.end() ? "nothing" : (*theirs)->name, program.rank.value,
                  ours == starts.end() ? "nothing" : (*ours)->name)};
}

std::optional<Violation> check_receives_first(const Layout& layout, const Program& program) {
  const Op* other = nullptr;
  for (const Op* op : starts_of(program)) {
    const auto& start = std::get<op::Start>(op->body);
    const RankId sender = layout.groups[start.group.value].members.front();
    if (start.pattern != op::Pattern::kTransfer || sender == program.rank) {
      other = op;
    } else if (other != nullptr) {
      return Violation{{program.rank, sender},
                       fmt::format("rank {} starts {} before rank {} has given it {}",
                                   program.rank.value, other->name, sender.value, op->name)};
    }
  }
  return {};
}

std::optional<Violation> check_membership(const Layout& layout, const Program& program) {
  for (const Op& op : program.ops) {
    const auto* start = std::get_if<op::Start>(&op.body);
    if (start != nullptr && layout.groups.at(start->group.value).index_of(program.rank) < 0) {
      return Violation{
          {program.rank},
          fmt::format("rank {} at {} uses a group that it is not in", program.rank.value, op.name)};
    }
  }
  return {};
}

std::optional<Violation> check_outputs(const Layout& layout, const Program& program) {
  for (const Op& op : program.ops) {
    const auto* start = std::get_if<op::Start>(&op.body);
    if (start != nullptr && !output_fits(layout, program, *start)) {
      return Violation{{program.rank},
                       fmt::format("rank {} at {} receives into a buffer of the wrong type or size",
                                   program.rank.value, op.name)};
    }
  }
  return {};
}

// Plays the Programs with every Start blocking until all members have reached it. That is
// stricter than any transport, so what passes here cannot deadlock on one.
class DeadlockCheck {
 public:
  DeadlockCheck(const Layout& layout, std::span<const Program> programs)
      : layout_(layout), ranks_(programs.size()), arrived_(layout.groups.size()) {
    for (const Program& program : programs) ranks_[program.rank.value].ops = starts_of(program);
  }

  std::optional<Violation> find_deadlock() {
    std::vector<RankId> runnable(ranks_.size());
    for (int32_t rank = 0; rank < std::ssize(ranks_); ++rank) runnable[rank] = {rank};
    while (!runnable.empty()) {
      const RankId rank = runnable.back();
      runnable.pop_back();
      if (done(rank)) continue;
      const GroupId id = group_at(rank);
      const Group& group = layout_.groups[id.value];
      if (++arrived_[id.value] < group.size()) continue;
      arrived_[id.value] = 0;
      for (const RankId member : group.members) {
        ++ranks_[member.value].passed;
        runnable.push_back(member);
      }
    }
    for (RankId rank{0}; rank.value < std::ssize(ranks_); ++rank.value) {
      if (!done(rank)) return describe_cycle(rank);
    }
    return {};
  }

 private:
  struct Rank {
    std::vector<const Op*> ops;
    size_t passed = 0;  // Over all steps.
  };

  bool done(RankId rank) const {
    const Rank& state = ranks_[rank.value];
    return state.passed == state.ops.size() * (layout_.stages() + 2);
  }
  const Op& op_at(RankId rank) const {
    const Rank& state = ranks_[rank.value];
    return *state.ops[state.passed % state.ops.size()];
  }
  GroupId group_at(RankId rank) const { return std::get<op::Start>(op_at(rank).body).group; }

  // Members start equally many ops on a group, so a rank that is waited for is stuck too.
  RankId waited_for(RankId rank) const {
    const std::vector<RankId>& members = layout_.groups[group_at(rank).value].members;
    return *std::find_if(members.begin(), members.end(),
                         [&](RankId member) { return group_at(member) != group_at(rank); });
  }

  Violation describe_cycle(RankId rank) const {
    std::vector<RankId> path;
    for (; std::find(path.begin(), path.end(), rank) == path.end(); rank = waited_for(rank)) {
      path.push_back(rank);
    }
    path.erase(path.begin(), std::find(path.begin(), path.end(), rank));
    std::string message = "deadlock";
    for (const RankId waiter : path) {
      message += fmt::format("{} rank {} at {} waits for rank {}", waiter == rank ? ":" : ";",
                             waiter.value, op_at(waiter).name, waited_for(waiter).value);
    }
    return {path, message};
  }

  const Layout& layout_;
  std::vector<Rank> ranks_;
  std::vector<int> arrived_;  // By group.
};

}  // namespace

std::optional<Violation> verify_communication(const Layout& layout,
                                              std::span<const Program> programs) {
  for (const Program& program : programs) {
    if (auto violation = check_membership(layout, program)) return violation;
  }
  for (GroupId group{0}; group.value < std::ssize(layout.groups); ++group.value) {
    if (auto violation = compare_members(layout, programs, group)) return violation;
  }
  if (auto violation = DeadlockCheck(layout, programs).find_deadlock()) return violation;
  for (const Program& program : programs) {
    if (auto violation = compare_with_stage(layout, programs, program)) return violation;
    if (auto violation = check_receives_first(layout, program)) return violation;
    if (auto violation = check_outputs(layout, program)) return violation;
  }
  return {};
}

std::optional<Violation> verify(const Layout& layout, std::span<const Program> programs) {
  // A disagreement between ranks explains more than the stale read that follows from it.
  if (auto violation = verify_communication(layout, programs)) return violation;
  for (const Program& program : programs) {
    if (auto violation = verify_rank(layout, program)) return violation;
  }
  return {};
}

}  // namespace lockstep
