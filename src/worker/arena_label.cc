#include "worker/arena_label.h"

#include <algorithm>

#include "program/expert_parts.h"

namespace lockstep {
namespace {

constexpr int32_t kNoExpert = -1;

std::vector<int32_t> experts_of_slices(const WeightTable& table) {
  std::vector<int32_t> experts;
  for (const ExpertSlices& slices : table.of_experts) {
    experts.insert(experts.end(), slices.experts.begin(), slices.experts.end());
  }
  return experts;
}

}  // namespace

int64_t ArenaLabel::bytes_for(const WeightTable& table) {
  return (1 + std::ssize(experts_of_slices(table))) * int64_t{sizeof(int32_t)};
}

ArenaLabel::ArenaLabel(void* memory, const Shard& shard)
    : shard_(shard),
      loaded_(static_cast<std::atomic<int32_t>*>(memory)),
      wanted_(experts_of_slices(shard.weights)),
      open_moves_(wanted_.size()) {
  held_ = {loaded_ + 1, wanted_.size()};
}

WeightTable ArenaLabel::begin_reloading() {
  const WeightTable& all = shard_.weights;
  // The placement table is the rank's own state, and not in the arena.
  WeightTable missing{.replicas = all.replicas};
  std::vector<WeightSlice> slices;
  for (size_t i = 0; i < held_.size(); ++i) {
    if (held_[i] == wanted_[i]) continue;
    held_[i] = kNoExpert;
    if (slices.empty()) slices = all.slices();
    missing.plain.push_back(slices[all.plain.size() + i]);
  }
  return missing;
}

void ArenaLabel::end_loading() {
  std::ranges::copy(wanted_, held_.begin());
  *loaded_ = 1;
}

void ArenaLabel::begin_move(const ExpertMove& move) {
  for (const auto& [entry, expert] : targets_of(move)) {
    held_[entry] = kNoExpert;
    ++open_moves_[entry];
  }
}

void ArenaLabel::end_move(const ExpertMove& move) {
  for (const auto& [entry, expert] : targets_of(move)) {
    if (--open_moves_[entry] == 0) held_[entry] = expert;
  }
}

std::vector<std::pair<size_t, int32_t>> ArenaLabel::targets_of(const ExpertMove& move) const {
  std::vector<std::pair<size_t, int32_t>> targets;
  for (const Op& op : shard_.program.ops) {
    const auto* import = std::get_if<op::ImportExpert>(&op.body);
    if (import == nullptr || !is_in(import->held, move)) continue;
    const op::HeldExperts& held = import->held;
    const op::MlpWeights& layer = held.layers[move.layer - held.first_layer];
    size_t first = 0;
    for (const ExpertSlices& slices : shard_.weights.of_experts) {
      const BufferId buffer = slices.first.to.buffer;
      for (const ExpertCopy& copy : move.copies) {
        const int32_t place = copy.to - held.first_expert;
        if ((buffer == layer.gate_up || buffer == layer.down) && place >= 0 && place < held.count) {
          targets.emplace_back(first + place, move.placement.at(copy.to));
        }
      }
      first += slices.experts.size();
    }
  }
  return targets;
}

}  // namespace lockstep
