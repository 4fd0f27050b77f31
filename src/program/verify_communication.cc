#include <fmt/core.h>

#include <algorithm>

#include "program/exchange.h"
#include "program/listing.h"
#include "program/verifier.h"

namespace lockstep {
namespace {

// The ops of one pass that begin communication, for each rank.
using Starts = std::vector<std::vector<const Op*>>;

Starts starts_of(std::span<const Program> programs, int32_t pass) {
  Starts starts;
  for (const Program& program : programs) {
    std::vector<const Op*>& own = starts.emplace_back();
    const Range ops = program.pass(pass);
    for (const Op& op : std::span(program.ops).subspan(ops.begin, ops.size())) {
      if (group_of(op.body).valid()) own.push_back(&op);
    }
  }
  return starts;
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
  const auto has_one_for_each = [&](BufferId id) {
    return id.valid() && program[id].cols == group.size() && program[id].dtype == DType::kI32;
  };
  if (start.pattern == op::Pattern::kCounts) return has_one_for_each(start.in);
  if (start.pattern == op::Pattern::kMove) return in.rows == Rows::kFixed && out.rows == in.rows;
  if (op::is_all_to_all(start.pattern)) {
    const bool outward = start.pattern == op::Pattern::kDispatch;
    const std::pair rows((outward ? in : out).rows, (outward ? out : in).rows);
    if (start.group != layout.rail_group(layout.place_of(program.rank))) {
      return rows == std::pair(Rows::kSent, Rows::kReceived);
    }
    return rows == std::pair(Rows::kRailSent, Rows::kRailReceived) &&
           (!start.rows_to.valid() ||
            (has_one_for_each(start.rows_to) && has_one_for_each(start.rows_from)));
  }
  const bool gathers = start.pattern == op::Pattern::kAllGather;
  const Rows whole = group.size() > layout.lane_width ? Rows::kStageTokens : Rows::kTokens;
  return (gathers ? in : out).rows == Rows::kTokens && (gathers ? out : in).rows == whole;
}

// The same for any op. Rows that go through peer memory land at their places among the stage's.
bool outputs_fit(const Layout& layout, const Program& program, const op::Any& body) {
  const auto alike = [&](BufferId own, BufferId stage) {
    const Rows sent =
        exchange_of(body)->hop == op::Hop::kNode ? Rows::kRailReceived : Rows::kTokens;
    return own.valid() && stage.valid() && program[own].rows == sent &&
           program[stage].rows == Rows::kStageTokens && program[own].cols == program[stage].cols &&
           program[own].dtype == program[stage].dtype;
  };
  if (uses_peer_memory(body)) {
    if (const auto* op = std::get_if<op::Dispatch>(&body)) {
      return alike(op->in.values, op->out.values) && alike(op->in.experts, op->out.experts) &&
             alike(op->in.weights, op->out.weights);
    }
    if (const auto* op = std::get_if<op::Combine>(&body)) {
      return alike(op->out, op->in) && alike(op->sent_experts, op->received_experts);
    }
  }
  return std::ranges::all_of(collectives_of(body), [&](const op::Start& start) {
    return output_fits(layout, program, start);
  });
}

// Members agree if they describe their ops alike, since the sizes in those words are formulas.
std::optional<Violation> compare_members(const Layout& layout, std::span<const Program> programs,
                                         const Starts& starts, GroupId id) {
  const auto signatures = [&](RankId rank) {
    std::vector<std::string> texts;
    for (const Op* op : starts[rank.value]) {
      if (group_of(op->body) != id) continue;
      texts.push_back(fmt::format("{}{} ({})", op->name, suffix_of(*op),
                                  describe_communication(layout, programs[rank.value], op->body)));
    }
    texts.emplace_back("nothing");
    return texts;
  };
  const Group& group = layout.groups[id.value];
  const RankId first = group.members.front();
  const std::vector<std::string> expected = signatures(first);
  for (const RankId member : std::span(group.members).subspan(1)) {
    const std::vector<std::string> found = signatures(member);
    if (found == expected) continue;
    const auto [theirs, ours] = std::ranges::mismatch(expected, found);
    return Violation{{first, member},
                     fmt::format("on the group for {}, rank {} starts {} where rank {} starts {}",
                                 group.purpose, first.value, *theirs, member.value, *ours)};
  }
  return {};
}

// Ops of different groups can change places without a deadlock, and then move stale data.
std::optional<Violation> compare_with_stage(const Layout& layout, const Starts& starts,
                                            RankId rank) {
  const RankId first = layout.rank_at({.stage = layout.place_of(rank).stage});
  const std::vector<const Op*>& expected = starts[first.value];
  const std::vector<const Op*>& found = starts[rank.value];
  const auto [theirs, ours] = std::ranges::mismatch(expected, found, {}, &Op::name, &Op::name);
  if (theirs == expected.end() && ours == found.end()) return {};
  return Violation{{first, rank},
                   fmt::format("in one stage, rank {} starts {} where rank {} starts {}",
                               first.value, theirs == expected.end() ? "nothing" : (*theirs)->name,
                               rank.value, ours == found.end() ? "nothing" : (*ours)->name)};
}

std::optional<Violation> check_receives_first(const Layout& layout, const Starts& starts,
                                              RankId rank) {
  const Op* other = nullptr;
  for (const Op* op : starts[rank.value]) {
    const auto* start = std::get_if<op::Start>(&op->body);
    const RankId sender = layout.groups[group_of(op->body).value].members.front();
    if (start == nullptr || start->pattern != op::Pattern::kTransfer || sender == rank) {
      other = op;
    } else if (other != nullptr) {
      return Violation{{rank, sender},
                       fmt::format("rank {} starts {} before rank {} has given it {}", rank.value,
                                   other->name, sender.value, op->name)};
    }
  }
  return {};
}

// Reports the first op of any rank for which `holds` is false.
template <class Test>
std::optional<Violation> check_each(std::span<const Program> programs, const Starts& starts,
                                    std::string_view problem, Test holds) {
  for (const Program& program : programs) {
    for (const Op* op : starts[program.rank.value]) {
      if (holds(program, op->body)) continue;
      return Violation{{program.rank},
                       fmt::format("rank {} at {} {}", program.rank.value, op->name, problem)};
    }
  }
  return {};
}

// Plays a pass with all communication blocking until all members have reached it. That is
// stricter than any transport, so what passes here cannot deadlock on one.
class DeadlockCheck {
 public:
  DeadlockCheck(const Layout& layout, const Starts& starts)
      : layout_(layout), arrived_(layout.groups.size()) {
    for (const std::vector<const Op*>& ops : starts) ranks_.push_back({ops});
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
    std::span<const Op* const> ops;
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
  GroupId group_at(RankId rank) const { return group_of(op_at(rank).body); }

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

std::optional<Violation> verify_pass(const Layout& layout, std::span<const Program> programs,
                                     int32_t pass) {
  const Starts starts = starts_of(programs, pass);
  const auto is_member = [&](const Program& program, const op::Any& body) {
    return layout.groups.at(group_of(body).value).index_of(program.rank) >= 0;
  };
  if (auto violation = check_each(programs, starts, "uses a group that it is not in", is_member)) {
    return violation;
  }
  for (GroupId group{0}; group.value < std::ssize(layout.groups); ++group.value) {
    if (auto violation = compare_members(layout, programs, starts, group)) return violation;
  }
  if (auto violation = DeadlockCheck(layout, starts).find_deadlock()) return violation;
  for (const Program& program : programs) {
    if (auto violation = compare_with_stage(layout, starts, program.rank)) return violation;
    if (auto violation = check_receives_first(layout, starts, program.rank)) return violation;
  }
  return check_each(programs, starts, "receives into a buffer of the wrong type or size",
                    [&](const Program& program, const op::Any& body) {
                      return outputs_fit(layout, program, body);
                    });
}

}  // namespace

std::optional<Violation> verify_communication(const Layout& layout,
                                              std::span<const Program> programs) {
  const auto passes = static_cast<int32_t>(layout.passes().size());
  for (const Program& program : programs) {
    if (program.passes() == passes) continue;
    return Violation{{program.rank},
                     fmt::format("rank {} has {} passes for the layout's {} classes of steps",
                                 program.rank.value, program.passes(), passes)};
  }
  for (int32_t pass = 0; pass < passes; ++pass) {
    if (auto violation = verify_pass(layout, programs, pass)) return violation;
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
