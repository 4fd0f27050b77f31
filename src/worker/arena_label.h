#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "model/model.h"

namespace lockstep {

// Records what an arena holds, in memory that outlasts the rank. However the rank ends, the label
// claims nothing that is not so: an entry is erased before its weights are overwritten, and set
// only once they are whole.
class ArenaLabel {
 public:
  static int64_t bytes_for(const WeightTable& table);
  // `memory` starts as zero. It and `shard` outlive the label.
  ArenaLabel(void* memory, const Shard& shard);

  // Whether loading has ended once. Only routed experts can differ from the shard's after that.
  bool loaded() const { return *loaded_ != 0; }

  // What an arena that is loaded() lacks of the shard, all of it as WeightTable::plain.
  WeightTable begin_reloading();
  // The arena holds the whole shard.
  void end_loading();

  // Around each step that moves experts. Moves end in the order in which they began.
  void begin_move(const ExpertMove& move);
  void end_move(const ExpertMove& move);

 private:
  // The entries that the move overwrites, each with the logical expert that it then holds.
  std::vector<std::pair<size_t, int32_t>> targets_of(const ExpertMove& move) const;

  const Shard& shard_;
  std::atomic<int32_t>* loaded_;
  // For each slice of WeightTable::of_experts, in order: its logical expert, or kNoExpert.
  std::span<std::atomic<int32_t>> held_;
  std::vector<int32_t> wanted_;
  std::vector<int32_t> open_moves_;  // That overwrite each.
};

}  // namespace lockstep
