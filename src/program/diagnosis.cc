#include "program/diagnosis.h"

#include <algorithm>
#include <set>

namespace lockstep {
namespace {

using Cause = Diagnosis::Cause;

template <class Test>
std::vector<RankId> ranks_where(const CellSnapshot& scene, Test test) {
  std::vector<RankId> ranks;
  for (RankId rank{0}; rank.value < std::ssize(scene.ranks); ++rank.value) {
    if (test(rank, scene.ranks[rank.value])) ranks.push_back(rank);
  }
  return ranks;
}

// The Start that the rank's stamp is on, or whose Finish it is on.
const op::Start* stamped_start(const CellSnapshot& scene, RankId rank, bool or_finish) {
  const std::vector<Op>& ops = scene.programs[rank.value].ops;
  const int32_t index = scene.ranks[rank.value].position.op;
  if (index < 0 || index >= std::ssize(ops)) return nullptr;
  const auto* finish = or_finish ? std::get_if<op::Finish>(&ops[index].body) : nullptr;
  return std::get_if<op::Start>(&ops[finish != nullptr ? finish->start : index].body);
}

GroupId current_group(const CellSnapshot& scene, RankId rank) {
  const std::vector<Call>& calls = scene.ranks[rank.value].calls;
  if (scene.phase == Phase::kRehearse) return calls.empty() ? GroupId{} : calls.back().group;
  const op::Start* start = stamped_start(scene, rank, true);
  return start != nullptr ? start->group : GroupId{};
}

// Grows with every collective that the rank enters on `group`, alike on all members.
std::pair<int64_t, int64_t> entered(const CellSnapshot& scene, RankId rank, GroupId group) {
  const RankSnapshot& seen = scene.ranks[rank.value];
  if (scene.phase == Phase::kRehearse) {
    return {0, std::ranges::count(seen.calls, group, &Call::group)};
  }
  const std::vector<Op>& ops = scene.programs[rank.value].ops;
  const int64_t begun = std::clamp<int64_t>(int64_t{seen.position.op} + 1, 0, std::ssize(ops));
  return {seen.position.step, std::count_if(ops.begin(), ops.begin() + begun, [&](const Op& op) {
            const auto* start = std::get_if<op::Start>(&op.body);
            return start != nullptr && start->group == group;
          })};
}

// The counters wrap.
bool ahead(uint32_t count, uint32_t other) {
  return static_cast<int32_t>(count - other) > 0;
}

std::vector<RankId> awaited_peers(const Position& position) {
  std::vector<RankId> peers;
  for (const Tally& tally : position.tallies) {
    if (tally.expected != tally.received || tally.sent != tally.taken) peers.push_back(tally.peer);
  }
  return peers;
}

Tally tally_of(const Position& position, RankId peer) {
  const auto found = std::ranges::lower_bound(position.tallies, peer, {}, &Tally::peer);
  return found != position.tallies.end() && found->peer == peer ? *found : Tally{.peer = peer};
}

// Two ranks exchange messages in one order, which the verifier has shown. So if a peer has sent
// more than this rank has received, it has sent the one that this rank waits for.
std::vector<LostMessage> find_lost_messages(const CellSnapshot& scene) {
  std::vector<LostMessage> lost;
  for (const RankId rank : ranks_where(
           scene, [&](RankId any, const RankSnapshot&) { return is_waiting(scene, any); })) {
    for (const Tally& ours : scene.ranks[rank.value].position.tallies) {
      const Tally theirs = tally_of(scene.ranks[ours.peer.value].position, rank);
      const bool message = ours.expected != ours.received && ahead(theirs.sent, ours.received);
      const bool receipt = ours.sent != ours.taken && ahead(theirs.received, ours.taken);
      if (message || receipt) lost.push_back({ours.peer, rank});
    }
  }
  std::ranges::stable_sort(lost, {}, [&](const LostMessage& message) {
    const Position& position = scene.ranks[message.to.value].position;
    return std::pair(position.step, position.op);
  });
  return lost;
}

// A rank that has lost messages with several peers, when no others have, is alone at fault.
std::vector<RankId> ends_of(const std::vector<LostMessage>& lost) {
  std::set<RankId> ends;
  for (const LostMessage& message : lost) ends.insert({message.from, message.to});
  for (const RankId rank : {lost[0].from, lost[0].to}) {
    const auto involves = [&](const LostMessage& any) {
      return any.from == rank || any.to == rank;
    };
    if (ends.size() > 2 && std::ranges::all_of(lost, involves)) return {rank};
  }
  return {ends.begin(), ends.end()};
}

bool agree(const Call* one, size_t member, const Call* other, size_t other_member) {
  if (one == nullptr || other == nullptr) return one == other;
  const auto at = [](const std::vector<int64_t>& list, size_t i) {
    return i < list.size() ? list[i] : 0;
  };
  return one->round == other->round && one->bytes == other->bytes && one->op == other->op &&
         at(one->bytes_to, other_member) == at(other->bytes_from, member) &&
         at(other->bytes_to, member) == at(one->bytes_from, other_member);
}

// What each member has made of one collective: a call, null for none, or nothing yet.
using Entries = std::vector<std::optional<const Call*>>;

std::optional<Diagnosis> compare(const Group& group, const Entries& entries) {
  const auto differ = [&](size_t i, size_t j) {
    return i != j && entries[i] && entries[j] && !agree(*entries[i], i, *entries[j], j);
  };
  std::vector<int> quarrels(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    for (size_t j = 0; j < entries.size(); ++j) quarrels[i] += differ(i, j) ? 1 : 0;
  }
  const int most = std::ranges::max(quarrels);
  if (most == 0) return {};
  Diagnosis diagnosis{.cause = Cause::kMismatch};
  for (size_t i = 0; i < entries.size(); ++i) {
    if (quarrels[i] != most) continue;
    diagnosis.culprits.push_back(group.members[i]);
    for (size_t j = 0; j < entries.size() && !diagnosis.mismatch.witness.valid(); ++j) {
      if (differ(i, j)) diagnosis.mismatch = {*entries[i], group.members[j], *entries[j]};
    }
  }
  return diagnosis;
}

std::optional<Diagnosis> find_mismatch_on(const CellSnapshot& scene, GroupId id) {
  const Group& group = scene.layout.groups[id.value];
  std::vector<std::vector<const Call*>> calls;
  size_t longest = 0;
  for (const RankId member : group.members) {
    std::vector<const Call*>& own = calls.emplace_back();
    for (const Call& call : scene.ranks[member.value].calls) {
      if (call.group == id) own.push_back(&call);
    }
    longest = std::max(longest, own.size());
  }
  for (size_t index = 0; index < longest; ++index) {
    Entries entries(calls.size());
    for (size_t member = 0; member < calls.size(); ++member) {
      if (!scene.ranks[group.members[member].value].owes) entries[member] = nullptr;
      if (index < calls[member].size()) entries[member] = calls[member][index];
    }
    if (std::optional<Diagnosis> diagnosis = compare(group, entries)) return diagnosis;
  }
  return {};
}

}  // namespace

bool is_waiting(const CellSnapshot& scene, RankId rank) {
  const RankSnapshot& seen = scene.ranks[rank.value];
  if (!seen.owes) return false;
  // A GPU runs behind its host, and stamps a Finish only when the collective has ended.
  if (scene.layout.device == Device::kCuda && scene.phase >= Phase::kCapture) {
    return stamped_start(scene, rank, false) != nullptr;
  }
  return seen.position.activity == Activity::kAwaitingPeers;
}

std::vector<Wait> find_waits(const CellSnapshot& scene) {
  std::vector<Wait> waits;
  for (RankId rank{0}; rank.value < std::ssize(scene.ranks); ++rank.value) {
    if (!is_waiting(scene, rank)) continue;
    Wait& wait = waits.emplace_back(Wait{rank, current_group(scene, rank)});
    if (wait.group.valid()) {
      const auto needed = entered(scene, rank, wait.group);
      for (const RankId member : scene.layout.groups[wait.group.value].members) {
        if (entered(scene, member, wait.group) < needed) wait.on.push_back(member);
      }
    }
    if (wait.on.empty()) wait.on = awaited_peers(scene.ranks[rank.value].position);
  }
  return waits;
}

std::optional<Diagnosis> find_mismatch(const CellSnapshot& scene) {
  if (scene.phase != Phase::kRehearse) return {};
  for (GroupId group{0}; group.value < std::ssize(scene.layout.groups); ++group.value) {
    if (std::optional<Diagnosis> diagnosis = find_mismatch_on(scene, group)) return diagnosis;
  }
  return {};
}

Diagnosis diagnose(const CellSnapshot& scene) {
  if (std::optional<Diagnosis> mismatch = find_mismatch(scene)) return *mismatch;
  std::vector<RankId> ranks =
      ranks_where(scene, [](RankId, const RankSnapshot& seen) { return seen.silent; });
  if (!ranks.empty()) return {Cause::kSilent, ranks};

  ranks = ranks_where(scene, [&](RankId rank, const RankSnapshot& seen) {
    return seen.owes && !is_waiting(scene, rank);
  });
  if (!ranks.empty()) return {Cause::kStuck, ranks};

  if (std::vector<LostMessage> lost = find_lost_messages(scene); !lost.empty()) {
    return {Cause::kLostMessages, ends_of(lost), lost};
  }
  const std::vector<Wait> waits = find_waits(scene);
  for (const Wait& wait : waits) {
    if (wait.on.empty()) ranks.push_back(wait.rank);
  }
  if (ranks.empty()) {
    for (const Wait& wait : waits) ranks.push_back(wait.rank);
  }
  if (!ranks.empty()) return {Cause::kCollective, ranks};
  return {Cause::kUnanswered, ranks_where(scene, [&](RankId rank, const RankSnapshot&) {
            return scene.layout.samples(rank);
          })};
}

}  // namespace lockstep
