#include "program/diagnosis.h"

#include <algorithm>
#include <optional>

namespace lockstep {
namespace {

// The index of the Start that a rank is inside of, if it is communicating.
std::optional<int32_t> pending_start(const Program& program, const Position& position) {
  const bool in_step = position.step > position.steps_done;
  if (!in_step || position.op < 0 || position.op >= std::ssize(program.ops)) return {};
  const op::Any& body = program.ops[position.op].body;
  if (const auto* finish = std::get_if<op::Finish>(&body)) return finish->start;
  if (std::holds_alternative<op::Start>(body)) return position.op;
  return {};
}

// How many ops a rank has started on `group` once it has begun op `last`.
int64_t started_on(const Program& program, GroupId group, int32_t last) {
  const auto end = program.ops.begin() + std::clamp<int64_t>(last + 1, 0, std::ssize(program.ops));
  return std::count_if(program.ops.begin(), end, [&](const Op& op) {
    const auto* start = std::get_if<op::Start>(&op.body);
    return start != nullptr && start->group == group;
  });
}

}  // namespace

std::vector<RankId> find_culprits(const Layout& layout, std::span<const Program> programs,
                                  std::span<const Position> positions, int64_t last_step) {
  std::vector<RankId> suspended;
  std::vector<RankId> computing;
  std::vector<RankId> communicating;
  for (const Program& program : programs) {
    const Position& position = positions[program.rank.value];
    if (position.suspended) suspended.push_back(program.rank);
    if (position.steps_done >= last_step) continue;
    const std::optional<int32_t> start = pending_start(program, position);
    if (!start) {
      computing.push_back(program.rank);
      continue;
    }
    const GroupId group = std::get<op::Start>(program.ops[*start].body).group;
    const std::pair needed(position.step, started_on(program, group, *start));
    const std::vector<RankId>& members = layout.groups[group.value].members;
    const bool all_entered = std::all_of(members.begin(), members.end(), [&](RankId member) {
      const Position& other = positions[member.value];
      return std::pair(other.step, started_on(programs[member.value], group, other.op)) >= needed;
    });
    if (all_entered) communicating.push_back(program.rank);
  }
  if (!suspended.empty()) return suspended;
  return computing.empty() ? communicating : computing;
}

}  // namespace lockstep
