#include "worker/direct_exchange.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep {

DirectExchange::DirectExchange(const Layout& layout, const Program& program, Backend& backend,
                               int32_t most_rows)
    : layout_(layout),
      program_(program),
      backend_(backend),
      most_rows_(most_rows),
      roles_(program.ops.size(), Role::kUnchanged) {
  for (int32_t index = 0; index < std::ssize(program.ops); ++index) {
    const op::Any& body = program.ops[index].body;
    if (const auto* pack = std::get_if<op::Pack>(&body)) {
      const auto* clear = std::get_if<op::Zero>(&program.ops.at(index - 1).body);
      LOCKSTEP_CHECK(clear != nullptr && clear->out == pack->counts);
      roles_[index - 1] = roles_[index] = Role::kLeftOut;
      layers_.push_back({.pack = pack});
    } else if (const auto* start = std::get_if<op::Start>(&body)) {
      if (op::is_all_to_all(start->pattern)) roles_[index] = adopt(index, *start);
    } else if (const auto* finish = std::get_if<op::Finish>(&body)) {
      if (roles_[finish->start] == Role::kLeftOut) roles_[index] = Role::kLeftOut;
      if (roles_[finish->start] == Role::kSend) roles_[index] = Role::kReceive;
    } else if (const auto* unpack = std::get_if<op::Unpack>(&body)) {
      layers_.back().out = unpack->out;
      roles_[index] = Role::kLeftOut;
    }
  }
}

DirectExchange::Role DirectExchange::adopt(int32_t index, const op::Start& start) {
  Layer& layer = layers_.back();
  if (start.pattern == op::Pattern::kReturn) {
    layer.combine = index;
    layer.results = start.in;
    return Role::kCombine;
  }
  if (start.in == layer.pack->sent_experts) layer.received_experts = start.out;
  if (start.in == layer.pack->sent_weights) layer.received_weights = start.out;
  if (start.in != layer.pack->sent) return Role::kLeftOut;
  layer.dispatch = index;
  layer.received = start.out;
  return Role::kSend;
}

bool DirectExchange::serves(const StepShape& shape) const {
  const auto fits = [&](LaneRows lane) { return lane.tokens <= most_tokens(); };
  return !layers_.empty() && std::ranges::all_of(shape.lanes, fits);
}

const DirectExchange::Layer& DirectExchange::layer_of(int32_t op) const {
  return *std::ranges::lower_bound(layers_, op, {}, &Layer::combine);
}

RoutedRows DirectExchange::rows_of(const Layer& layer, const StepShape& shape) const {
  const Place place = layout_.place_of(program_.rank);
  const int64_t first =
      split(shape.lanes[place.lane].tokens, layout_.lane_width, place.index).begin;
  const auto own = [&](BufferId buffer) {
    return static_cast<std::byte*>(backend_.address(buffer)) + first * program_[buffer].row_bytes();
  };
  RoutedRows rows{.in = own(layer.pack->in),
                  .experts = own(layer.pack->experts),
                  .weights = own(layer.pack->weights),
                  .out = own(layer.out),
                  .received = backend_.address(layer.received),
                  .received_experts = backend_.address(layer.received_experts),
                  .received_weights = backend_.address(layer.received_weights),
                  .results = backend_.address(layer.results)};
  for (const LaneRows& lane : shape.lanes) {
    for (int index = 0; index < layout_.lane_width; ++index) {
      rows.shares.push_back(
          static_cast<int32_t>(split(lane.tokens, layout_.lane_width, index).size()));
    }
  }
  return rows;
}

}  // namespace lockstep
