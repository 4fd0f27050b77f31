#include "comm/peer/wait_watch.h"

#include <algorithm>

#include "base/error.h"
#include "base/list.h"
#include "comm/common.h"

namespace lockstep::comm {
namespace {

void add_marked(const Group& group, const volatile int32_t* marks, std::vector<int>& ranks) {
  for (int member = 0; member < group.size(); ++member) {
    if (marks[member] != 0) ranks.push_back(group.members[member].value);
  }
}

}  // namespace

WaitWatch::WaitWatch(const Program& program, const Progress& progress, RankCounters& counters)
    : program_(program), progress_(progress), counters_(counters), starts_before_{0} {
  for (const Op& op : program.ops) {
    starts_before_.push_back(starts_before_.back() + (group_of(op.body).valid() ? 1 : 0));
  }
}

void WaitWatch::add(const Group& group, const WaitBoard& board) {
  watched_.push_back({&group, &board});
}

void WaitWatch::show() {
  const uint32_t starts = static_cast<uint32_t>(progress_.step) * starts_before_.back() +
                          starts_before_.at(progress_.op + 1);
  std::vector<int> missing;
  for (const auto& [group, board] : watched_) add_marked(*group, board->missing, missing);
  if (starts == shown_starts_ && missing == shown_missing_) return;
  for (const auto& [group, board] : watched_) {
    for (const RankId peer : group->members) {
      if (peer == program_.rank) continue;
      RankCounters::Messages& messages = counters_.peers.at(peer.value);
      messages.sent = messages.taken = messages.expected = starts;
      messages.received = std::ranges::count(missing, peer.value) > 0 ? starts - 1 : starts;
    }
  }
  shown_starts_ = starts;
  shown_missing_ = std::move(missing);
  ++counters_.transfers;  // The supervisor reads the counters again only after a move.
}

std::optional<std::string> WaitWatch::overdue(Milliseconds deadline) const {
  for (const auto& [group, board] : watched_) {
    if (board->overdue == 0) continue;
    std::vector<int> missing;
    add_marked(*group, board->missing, missing);
    // A sum is late whenever one of its terms is, so its sender is the less likely cause.
    if (missing.empty()) add_marked(*group, board->missing_sum, missing);
    return fmt::format("{}: {} waited {:g} s on the GPU for {}", describe(*group),
                       program_.ops.at(progress_.op).name,
                       std::chrono::duration<double>(deadline).count(),
                       counted_list("rank", missing));
  }
  return {};
}

}  // namespace lockstep::comm
