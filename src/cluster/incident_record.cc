#include "cluster/incident_record.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr size_t kRecentOps = 8;

std::vector<std::string> ops_up_to(const Program& program, int32_t stamp) {
  std::vector<std::string> names;
  if (stamp >= std::ssize(program.ops)) return names;
  const int64_t first = program.pass(program.pass_of(stamp)).begin;
  for (int32_t op = stamp; op >= first && names.size() < kRecentOps; --op) {
    const std::string& name = program.ops[op].name;
    // A Start and its Finish have one name.
    if (names.empty() || names.back() != name) names.push_back(name);
  }
  std::ranges::reverse(names);
  return names;
}

const char* state_of(const CellSnapshot& snapshot, RankId rank) {
  const RankSnapshot& seen = snapshot.ranks[rank.value];
  if (seen.position.suspended) return "stopped";
  if (seen.silent) return "silent";
  if (is_waiting(snapshot, rank)) return "waiting";
  return seen.owes ? "working" : "idle";
}

}  // namespace

IncidentRecord record_of(Incident incident, const RankTable& ranks) {
  const CellSnapshot snapshot = ranks.snapshot();
  IncidentRecord record{std::move(incident), snapshot.layout, ranks.nodes()};
  for (RankStatus& status : ranks.statuses()) {
    const RankId rank = status.rank;
    const RankSnapshot& seen = snapshot.ranks[rank.value];
    RankRecord& entry = record.ranks.emplace_back(RankRecord{.status = std::move(status),
                                                             .state = state_of(snapshot, rank),
                                                             .steps_done = seen.position.steps_done,
                                                             .output = ranks.output_of(rank)});
    if (snapshot.phase != Phase::kRehearse) {
      entry.recent_ops = ops_up_to(snapshot.programs[rank.value], seen.position.op);
    }
    for (const SelfTestCall& call :
         std::span(seen.calls).last(std::min(kRecentOps, seen.calls.size()))) {
      entry.recent_ops.push_back(fmt::format("{} (round {})", call.op, call.round));
    }
  }
  for (Wait& wait : find_waits(snapshot))
    record.ranks[wait.rank.value].waits_for = std::move(wait.on);
  return record;
}

}  // namespace lockstep
