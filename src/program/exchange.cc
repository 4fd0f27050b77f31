#include "program/exchange.h"

namespace lockstep {

Extents extents_of(const Layout& layout, RankId rank, const StepShape& shape) {
  const LaneRows& own = shape.lanes.at(layout.place_of(rank).lane);
  Extents extents{.tokens = own.tokens, .samples = own.samples};
  for (const LaneRows& lane : shape.lanes) extents.stage_tokens += lane.tokens;
  return extents;
}

Extents largest_extents(const Layout& layout, int64_t top_k) {
  const int32_t tokens = layout.limits.max_step_tokens;
  const int64_t takers = std::min<int64_t>(top_k, layout.stage_width());
  return {.tokens = tokens,
          .samples = layout.limits.max_samples,
          .stage_tokens = tokens * layout.lanes,
          .sent = static_cast<int32_t>(ceil_div(tokens, layout.lane_width) * takers),
          .received = tokens * layout.lanes};
}

Exchange exchange_of(const Layout& layout, const Program& program, const op::Start& start,
                     const StepShape& shape, const Traffic& traffic) {
  const Group& group = layout.groups[start.group.value];
  const Buffer& in = program[start.in];
  Exchange exchange;
  if (start.pattern == op::Pattern::kCounts) {
    exchange.arrivals = exchange.counts = std::vector<int64_t>(group.members.size(), 1);
    return exchange;
  }
  if (op::is_all_to_all(start.pattern)) {
    for (const int32_t rows : traffic.sent) exchange.counts.push_back(rows * in.cols);
    for (const int32_t rows : traffic.received) exchange.arrivals.push_back(rows * in.cols);
    if (start.pattern == op::Pattern::kReturn) exchange.counts.swap(exchange.arrivals);
    return exchange;
  }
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
