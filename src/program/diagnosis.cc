#include "program/diagnosis.h"

#include <algorithm>
#include <set>

namespace lockstep {
namespace {

using Cause = Diagnosis::Cause;

template <class Test>
std::vector<RankId> ranks_where(const CellSnapshot& cell, Test test) {
  std::vector<RankId> ranks;
  for (RankId rank{0}; rank.value < std::ssize(cell.ranks); ++rank.value) {
    if (test(rank, cell.ranks[rank.value])) ranks.push_back(rank);
  }
  return ranks;
}

// The group of the op that the rank's stamp is on, if that begins communication or, with
// `or_finish`, ends it.
GroupId stamped_group(const CellSnapshot& cell, RankId rank, bool or_finish) {
  const std::vector<Op>& ops = cell.programs[rank.value].ops;
  const int32_t index = cell.ranks[rank.value].position.op;
  if (index < 0 || index >= std::ssize(ops)) return {};
  const auto* finish = or_finish ? std::get_if<op::Finish>(&ops[index].body) : nullptr;
  return group_of(ops[finish != nullptr ? finish->start : index].body);
}

GroupId current_group(const CellSnapshot& cell, RankId rank) {
  const std::vector<SelfTestCall>& calls = cell.ranks[rank.value].calls;
  if (cell.phase == Phase::kRehearse) return calls.empty() ? GroupId{} : calls.back().group;
  return stamped_group(cell, rank, true);
}

// Grows with every collective that the rank enters on `group`, alike on all members.
std::pair<int64_t, int64_t> entered(const CellSnapshot& cell, RankId rank, GroupId group) {
  const RankSnapshot& seen = cell.ranks[rank.value];
  if (cell.phase == Phase::kRehearse) {
    return {0, std::ranges::count(seen.calls, group, &SelfTestCall::group)};
  }
  const Program& program = cell.programs[rank.value];
  const Range pass = program.pass(program.pass_of(seen.position.op));
  const int64_t begun = std::clamp<int64_t>(int64_t{seen.position.op} + 1, pass.begin, pass.end);
  return {seen.position.step,
          std::count_if(program.ops.begin() + pass.begin, program.ops.begin() + begun,
                        [&](const Op& op) { return group_of(op.body) == group; })};
}

// The counters wrap.
bool ahead(uint32_t count, uint32_t other) {
  return static_cast<int32_t>(count - other) > 0;
}

std::vector<RankId> awaited_peers(const RankPosition& position) {
  std::vector<RankId> peers;
  for (const MessageCounts& counts : position.messages) {
    if (counts.expected != counts.received || counts.sent != counts.taken)
      peers.push_back(counts.peer);
  }
  return peers;
}

MessageCounts messages_with(const RankPosition& position, RankId peer) {
  const auto found = std::ranges::lower_bound(position.messages, peer, {}, &MessageCounts::peer);
  return found != position.messages.end() && found->peer == peer ? *found
                                                                 : MessageCounts{.peer = peer};
}

// Two ranks exchange messages in one order, which the verifier has shown. So if a peer has sent
// more than this rank has received, it has sent the one that this rank waits for.
std::vector<LostMessage> find_lost_messages(const CellSnapshot& cell) {
  std::vector<LostMessage> lost;
  for (const RankId rank :
       ranks_where(cell, [&](RankId any, const RankSnapshot&) { return is_waiting(cell, any); })) {
    for (const MessageCounts& ours : cell.ranks[rank.value].position.messages) {
      const MessageCounts theirs = messages_with(cell.ranks[ours.peer.value].position, rank);
      const bool message = ours.expected != ours.received && ahead(theirs.sent, ours.received);
      const bool receipt = ours.sent != ours.taken && ahead(theirs.received, ours.taken);
      if (message || receipt) lost.push_back({ours.peer, rank});
    }
  }
  std::ranges::stable_sort(lost, {}, [&](const LostMessage& message) {
    const RankPosition& position = cell.ranks[message.to.value].position;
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

bool agree(const SelfTestCall* one, size_t member, const SelfTestCall* other, size_t other_member) {
  if (one == nullptr || other == nullptr) return one == other;
  const auto at = [](const std::vector<int64_t>& list, size_t i) {
    return i < list.size() ? list[i] : 0;
  };
  return one->round == other->round && one->bytes == other->bytes && one->op == other->op &&
         at(one->bytes_to, other_member) == at(other->bytes_from, member) &&
         at(other->bytes_to, member) == at(one->bytes_from, other_member);
}

// What each member has made of one collective: a call, null for none, or nothing yet.
using Entries = std::vector<std::optional<const SelfTestCall*>>;

std::optional<Diagnosis> compare(const Group& group, const Entries& entries) {
  const auto differ = [&](size_t i, size_t j) {
    return i != j && entries[i] && entries[j] && !agree(*entries[i], i, *entries[j], j);
  };
  std::vector<int> disagreements(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    for (size_t j = 0; j < entries.size(); ++j) disagreements[i] += differ(i, j) ? 1 : 0;
  }
  const int most = std::ranges::max(disagreements);
  if (most == 0) return {};
  Diagnosis diagnosis{.cause = Cause::kMismatch};
  for (size_t i = 0; i < entries.size(); ++i) {
    if (disagreements[i] != most) continue;
    diagnosis.culprits.push_back(group.members[i]);
    for (size_t j = 0; j < entries.size() && !diagnosis.mismatch.witness.valid(); ++j) {
      if (differ(i, j)) diagnosis.mismatch = {*entries[i], group.members[j], *entries[j]};
    }
  }
  return diagnosis;
}

std::optional<Diagnosis> find_mismatch_on(const CellSnapshot& cell, GroupId id) {
  const Group& group = cell.layout.groups[id.value];
  std::vector<std::vector<const SelfTestCall*>> calls;
  size_t longest = 0;
  for (const RankId member : group.members) {
    std::vector<const SelfTestCall*>& own = calls.emplace_back();
    for (const SelfTestCall& call : cell.ranks[member.value].calls) {
      if (call.group == id) own.push_back(&call);
    }
    longest = std::max(longest, own.size());
  }
  for (size_t index = 0; index < longest; ++index) {
    Entries entries(calls.size());
    for (size_t member = 0; member < calls.size(); ++member) {
      if (!cell.ranks[group.members[member].value].owes) entries[member] = nullptr;
      if (index < calls[member].size()) entries[member] = calls[member][index];
    }
    if (std::optional<Diagnosis> diagnosis = compare(group, entries)) return diagnosis;
  }
  return {};
}

}  // namespace

bool is_waiting(const CellSnapshot& cell, RankId rank) {
  const RankSnapshot& seen = cell.ranks[rank.value];
  if (!seen.owes) return false;
  // A GPU runs behind its host, and stamps a Finish only when the collective has ended.
  if (cell.layout.device == Device::kCuda && cell.phase >= Phase::kCapture) {
    return stamped_group(cell, rank, false).valid();
  }
  return seen.position.activity == Activity::kAwaitingPeers;
}

std::vector<Wait> find_waits(const CellSnapshot& cell) {
  std::vector<Wait> waits;
  for (RankId rank{0}; rank.value < std::ssize(cell.ranks); ++rank.value) {
    if (!is_waiting(cell, rank)) continue;
    Wait& wait = waits.emplace_back(Wait{rank, current_group(cell, rank)});
    if (wait.group.valid()) {
      const auto needed = entered(cell, rank, wait.group);
      for (const RankId member : cell.layout.groups[wait.group.value].members) {
        if (entered(cell, member, wait.group) < needed) wait.on.push_back(member);
      }
    }
    if (wait.on.empty()) wait.on = awaited_peers(cell.ranks[rank.value].position);
  }
  return waits;
}

std::optional<Diagnosis> find_mismatch(const CellSnapshot& cell) {
  if (cell.phase != Phase::kRehearse) return {};
  for (GroupId group{0}; group.value < std::ssize(cell.layout.groups); ++group.value) {
    if (std::optional<Diagnosis> diagnosis = find_mismatch_on(cell, group)) return diagnosis;
  }
  return {};
}

Diagnosis diagnose(const CellSnapshot& cell) {
  if (std::optional<Diagnosis> mismatch = find_mismatch(cell)) return *mismatch;
  std::vector<RankId> ranks =
      ranks_where(cell, [](RankId, const RankSnapshot& seen) { return seen.silent; });
  if (!ranks.empty()) return {Cause::kSilent, ranks};

  ranks = ranks_where(cell, [&](RankId rank, const RankSnapshot& seen) {
    return seen.owes && !is_waiting(cell, rank);
  });
  if (!ranks.empty()) return {Cause::kStuck, ranks};

  if (std::vector<LostMessage> lost = find_lost_messages(cell); !lost.empty()) {
    return {Cause::kLostMessages, ends_of(lost), lost};
  }
  const std::vector<Wait> waits = find_waits(cell);
  for (const Wait& wait : waits) {
    if (wait.on.empty()) ranks.push_back(wait.rank);
  }
  if (ranks.empty()) {
    for (const Wait& wait : waits) ranks.push_back(wait.rank);
  }
  if (!ranks.empty()) return {Cause::kCollective, ranks};
  return {Cause::kUnanswered, ranks_where(cell, [&](RankId rank, const RankSnapshot&) {
            return cell.layout.samples(rank);
          })};
}

}  // namespace lockstep
