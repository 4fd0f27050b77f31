#include "program/exchange.h"

namespace lockstep {

Extents extents_of(const Layout& layout, RankId rank, const StepShape& shape) {
  const LaneRows& own = shape.lanes.at(layout.place_of(rank).lane);
  Extents extents{.tokens = own.tokens, .samples = own.samples};
  for (const LaneRows& lane : shape.lanes) extents.stage_tokens += lane.tokens;
  return extents;
}

Exchange exchange_of(const Layout& layout, const Program& program, const op::Start& start,
                     const StepShape& shape) {
  const Group& group = layout.groups[start.group.value];
  const Buffer& in = program[start.in];
  Exchange exchange;
  if (!op::moves_shares(start.pattern)) {
    const int64_t rows = extents_of(layout, program.rank, shape).rows_of(in);
    exchange.counts.assign(group.members.size(), rows * in.cols);
    return exchange;
  }
  const auto share_of = [&](RankId rank) {
    const Place place = layout.place_of(rank);
    return split(shape.lanes[place.lane].tokens, layout.lane_width, place.index);
  };
  for (const RankId member : group.members) {
    exchange.counts.push_back(share_of(member).size() * in.cols);
  }
  const bool gathers = start.pattern == op::Pattern::kAllGather;
  (gathers ? exchange.in_offset : exchange.out_offset) = share_of(program.rank).begin * in.cols;
  return exchange;
}

}  // namespace lockstep
