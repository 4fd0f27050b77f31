// What the links to other cells need to know of this one.
#include "cluster/coordinator.h"

namespace lockstep {

Scheduler* Coordinator::scheduler_of(uint32_t epoch) {
  return epoch == cell_.epoch ? dispatcher_.scheduler() : nullptr;
}

void Coordinator::check_serving(uint32_t epoch) const {
  if (epoch == cell_.epoch && ready() && !case_ && !stopped_) return;
  fail(ErrorKind::kPeer, "the {} cell is {}",
       cell_.layout.role == CellRole::kPrefill ? "prefill" : "decode",
       epoch == cell_.epoch ? name_of(state()) : "restarting");
}

void Coordinator::check_export(const OpenLease& ask) const {
  if (drain_deadline_) fail(ErrorKind::kPeer, "the prefill cell is draining");
  check_request(KvExports::request_for(ask), dispatcher_.limits());
}

std::vector<std::vector<KvSourceRank>> Coordinator::page_sources(
    const std::string& own_address) const {
  const Layout& layout = cell_.layout;
  std::vector<std::vector<KvSourceRank>> lanes(layout.lanes);
  for (RankId rank{0}; rank.value < layout.world_size(); ++rank.value) {
    lanes[layout.place_of(rank).lane].push_back(
        {rank, layout.nodes == 1 ? own_address : rank_table_.node_of(rank).address,
         startup_.value().address(rank)});
  }
  return lanes;
}

void Coordinator::tell_ranks(const RankCommand& command) {
  send_to_all(ToRanks{.command = wire::encode(command)});
}

}  // namespace lockstep
