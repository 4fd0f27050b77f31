#include "comm/common.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/error.h"

namespace lockstep::comm {

std::string describe(const Group& group) {
  std::string ranks;
  const std::vector<RankId>& members = group.members;
  for (size_t first = 0, last = 0; first < members.size(); first = ++last) {
    while (last + 1 < members.size() && members[last + 1].value == members[last].value + 1) ++last;
    ranks += fmt::format("{}{}", first > 0 ? ", " : "", members[first].value);
    if (last > first) ranks += fmt::format("-{}", members[last].value);
  }
  return fmt::format("{} (ranks {})", group.purpose, ranks);
}

std::vector<GroupId> groups_of(const Layout& layout, RankId rank) {
  std::vector<GroupId> groups;
  for (int32_t id = 0; id < std::ssize(layout.groups); ++id) {
    if (layout.groups[id].index_of(rank) >= 0) groups.push_back({id});
  }
  return groups;
}

std::vector<Range> end_to_end(std::span<const int64_t> counts) {
  std::vector<Range> pieces;
  pieces.reserve(counts.size());
  int64_t begin = 0;
  for (const int64_t count : counts) {
    pieces.push_back({begin, begin + count});
    begin += count;
  }
  return pieces;
}

std::vector<Range> in_rooms(std::span<const int64_t> counts, std::span<const int64_t> rooms) {
  std::vector<Range> pieces = end_to_end(rooms.empty() ? counts : rooms);
  for (size_t i = 0; i < pieces.size(); ++i) {
    LOCKSTEP_CHECK(counts[i] >= 0 && counts[i] <= pieces[i].size());
    pieces[i].end = pieces[i].begin + counts[i];
  }
  return pieces;
}

Milliseconds poll_time(const Layout& layout, RankId rank) {
  const int64_t ranks = layout.ranks_of_node(layout.node_of(rank)).size();
  if (ranks > std::thread::hardware_concurrency()) return {};
  return Milliseconds(layout.nodes == 1 ? 50 : 1);
}

bool WaitTimer::exhausted() {
  const Clock::time_point now = Clock::now();
  waited_ += std::min<Clock::duration>(now - std::exchange(last_look_, now), 2 * kLongestSleep);
  return waited_ >= deadline_;
}

}  // namespace lockstep::comm
