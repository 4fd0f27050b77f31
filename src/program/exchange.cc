#include "program/exchange.h"

namespace lockstep {

Extents extents_of(const Layout& layout, RankId rank, const StepShape& shape) {
  const LaneRows& own = shape.lanes.at(layout.place_of(rank).lane);
  Extents extents{.tokens = own.tokens, .samples = own.samples};
  for (const LaneRows& lane : shape.lanes) extents.stage_tokens += lane.tokens;
  return extents;
}

Extents largest_extents(const Layout& layout, int32_t tokens, int64_t top_k) {
  const int64_t takers = std::min<int64_t>(top_k, layout.stage_width());
  return {.tokens = tokens,
          .samples = layout.limits.max_samples,
          .stage_tokens = tokens * layout.lanes,
          .sent = static_cast<int32_t>(ceil_div(tokens, layout.lane_width) * takers),
          .received = tokens * layout.lanes};
}

Range share_of(const Layout& layout, RankId rank, const StepShape& shape) {
  const Place place = layout.place_of(rank);
  return split(shape.lanes[place.lane].tokens, layout.lane_width, place.index);
}

std::vector<op::Start> collectives_of(const op::Any& body) {
  using enum op::Pattern;
  if (const auto* start = std::get_if<op::Start>(&body)) return {*start};
  const op::Exchange* exchange = exchange_of(body);
  if (exchange == nullptr || exchange->form == ExchangeForm::kDeviceInitiated) return {};
  const bool gathered = exchange->form == ExchangeForm::kGathered;
  const GroupId group = exchange->group;
  if (const auto* combine = std::get_if<op::Combine>(&body)) {
    return {{gathered ? kReduceScatter : kReturn, group, combine->in, combine->out}};
  }
  const auto& dispatch = std::get<op::Dispatch>(body);
  if (gathered) return {{kAllGather, group, dispatch.in.values, dispatch.out.values}};
  return {{kCounts, group, dispatch.counts, dispatch.arrivals},
          {kDispatch, group, dispatch.in.experts, dispatch.out.experts},
          {kDispatch, group, dispatch.in.weights, dispatch.out.weights},
          {kDispatch, group, dispatch.in.values, dispatch.out.values}};
}

std::set<std::pair<GroupId, op::Pattern>> point_to_point_patterns(const Program& program) {
  using enum op::Pattern;
  std::set<std::pair<GroupId, op::Pattern>> patterns;
  for (const Op& op : program.ops) {
    for (const op::Start& start : collectives_of(op.body)) {
      // The counts reach every pair that the other two all-to-alls can.
      if (start.pattern == kGather || start.pattern == kTransfer || start.pattern == kCounts) {
        patterns.emplace(start.group, start.pattern);
      }
    }
  }
  return patterns;
}

CollectiveSizes collective_sizes(const Layout& layout, const Program& program,
                                 const op::Start& start, const StepShape& shape,
                                 const RowCounts& counted) {
  const Group& group = layout.groups[start.group.value];
  const Buffer& in = program[start.in];
  CollectiveSizes sizes;
  if (start.pattern == op::Pattern::kCounts) {
    sizes.arrivals = sizes.counts = std::vector<int64_t>(group.members.size(), 1);
  } else if (op::is_all_to_all(start.pattern)) {
    for (const int32_t rows : counted.sent) sizes.counts.push_back(rows * in.cols);
    for (const int32_t rows : counted.received) sizes.arrivals.push_back(rows * in.cols);
    if (start.pattern == op::Pattern::kReturn) sizes.counts.swap(sizes.arrivals);
  } else if (op::moves_shares(start.pattern)) {
    for (const RankId member : group.members) {
      sizes.counts.push_back(share_of(layout, member, shape).size() * in.cols);
    }
    (start.pattern == op::Pattern::kAllGather ? sizes.in_offset : sizes.out_offset) =
        share_of(layout, program.rank, shape).begin * in.cols;
  } else {
    const int64_t rows = extents_of(layout, program.rank, shape).rows_of(in);
    sizes.counts.assign(group.members.size(), rows * in.cols);
  }
  return sizes;
}

}  // namespace lockstep
