#include "program/micro_batches.h"

#include <algorithm>

namespace lockstep {
namespace {

bool is_on_rail(const Op& op) {
  const op::Exchange* exchange = exchange_of(op.body);
  return exchange != nullptr && exchange->hop == op::Hop::kRail;
}

}  // namespace

std::vector<Op> interleave_micro_batches(std::span<const Op> pass) {
  const auto crossing = std::ranges::find_if(pass, is_on_rail);
  if (crossing == pass.end() || crossing->round > 0) return {pass.begin(), pass.end()};
  // A draft layer comes after the head, and runs whole.
  const auto head =
      std::find_if(crossing, pass.end(), [](const Op& op) { return layer_of(op.name) < 0; });
  const auto in_layers = [&](int64_t index) {
    return index < head - pass.begin() && layer_of(pass[index].name) >= layer_of(crossing->name);
  };
  const auto waits_for_rail = [&](int64_t index) {
    const auto* finish = std::get_if<op::Finish>(&pass[index].body);
    return finish != nullptr && is_on_rail(pass[finish->start]);
  };

  std::vector<Op> ops;
  std::vector<std::vector<int32_t>> new_index(3, std::vector<int32_t>(pass.size()));
  const auto append = [&](Range range, MicroBatch part) {
    std::vector<int32_t>& indices = new_index[static_cast<size_t>(part)];
    for (int64_t index = range.begin; index < range.end; ++index) {
      indices[index] = static_cast<int32_t>(ops.size());
      Op& op = ops.emplace_back(Op{pass[index].name, pass[index].body, part, pass[index].round});
      if (auto* finish = std::get_if<op::Finish>(&op.body)) finish->start = indices[finish->start];
    }
  };
  for (int64_t begin = 0, end = 1; begin < std::ssize(pass); begin = end++) {
    while (end < std::ssize(pass) && in_layers(end) == in_layers(begin) && !waits_for_rail(end))
      ++end;
    if (!in_layers(begin)) {
      append({begin, end}, MicroBatch::kWhole);
      continue;
    }
    append({begin, end}, MicroBatch::kFirst);
    append({begin, end}, MicroBatch::kSecond);
  }
  return ops;
}

StepShape shape_of(MicroBatch part, const Layout& layout, const StepShape& whole) {
  // So many rows of any matrix keep the alignment that a GPU's kernels expect of a buffer.
  const int64_t unit = layout.device == Device::kCuda ? 16 : 1;
  StepShape shape = whole;
  if (part == MicroBatch::kWhole) return shape;
  for (LaneRows& lane : shape.lanes) {
    lane = {static_cast<int32_t>(
        split(lane.tokens, 2, part == MicroBatch::kSecond ? 1 : 0, unit).size())};
  }
  return shape;
}

}  // namespace lockstep
