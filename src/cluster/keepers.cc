#include "cluster/keepers.h"

#include <fcntl.h>

#include <algorithm>
#include <csignal>

#include "base/descriptor_socket.h"
#include "base/log.h"
#include "control/keeper_messages.h"

namespace lockstep {

UniqueFd Keepers::connect(int64_t local_rank) {
  if (!keepers_.contains(local_rank)) {
    keepers_.emplace(local_rank, std::make_unique<ChildProcess>("a keeper", [](int socket) {
                       static_assert(kKeeperSupervisorFd == kFirstKeptFd);
                       close_descriptors_except({socket});
                       return become_subcommand("keeper");
                     }));
  }
  auto [for_rank, for_keeper] = DescriptorSocket::make_pair();
  // If this fails, the rank finds its socket closed and does without a keeper.
  DescriptorSocket(UniqueFd(fcntl(keepers_.at(local_rank)->channel().fd(), F_DUPFD_CLOEXEC, 0)))
      .send("rank", {for_keeper.get()});
  return std::move(for_rank);
}

void Keepers::discard(int64_t local_rank) {
  auto entry = keepers_.extract(local_rank);
  if (!entry) return;
  entry.mapped()->signal(SIGKILL);
  dying_.push_back(std::move(entry.mapped()));
}

void Keepers::discard_from(int64_t local_rank) {
  while (!empty() && keepers_.rbegin()->first >= local_rank) discard(keepers_.rbegin()->first);
}

void Keepers::discard_lost(int64_t first_rank) {
  for (auto next = keepers_.begin(); next != keepers_.end();) {
    const auto& [local_rank, process] = *next++;
    const std::optional<int> status = process->wait_status();
    if (!status && !process->suspended()) continue;
    log::warning("the keeper of rank {}'s weights {}, so that rank will load them again",
                 first_rank + local_rank, status ? describe_ending(*status) : "is stopped");
    discard(local_rank);
  }
}

bool Keepers::any_dying() {
  // One that is stuck in the driver must not hold up the cell. If its memory is needed, the rank
  // says that it has too little.
  constexpr double kSecondsToGiveUp = 10;
  std::erase_if(dying_, [](const auto& process) { return process->wait_status().has_value(); });
  return std::ranges::any_of(
      dying_, [](const auto& process) { return process->seconds_since_kill() < kSecondsToGiveUp; });
}

}  // namespace lockstep
