#include "worker/arena_label.h"

#include <gtest/gtest.h>

#include <set>

namespace lockstep {
namespace {

// Rank 0 of two, which holds the physical experts 0 to 7 of 16.
class Label : public testing::Test {
 protected:
  Label() {
    layout_.groups = make_groups(layout_);
    shard_ = model_.build(layout_, {0}, placement_);
    memory_.resize(ArenaLabel::bytes_for(shard_.weights) / sizeof(int32_t));
  }

  ExpertMove swap(int32_t own, int32_t others) {
    std::swap(placement_[2][own], placement_[2][others]);
    return {2, {{own, others}, {others, own}}, placement_[2]};
  }

  // The tensors that the rank's next process would read.
  std::set<std::string> missing() {
    const Shard shard = model_.build(layout_, {0}, placement_);
    std::vector<int32_t> memory = memory_;
    std::set<std::string> tensors;
    for (const WeightSlice& slice : ArenaLabel(memory.data(), shard).begin_reloading().plain) {
      tensors.insert(slice.tensor);
    }
    return tensors;
  }

  static std::set<std::string> tensors_of(int expert) {
    const std::string module = "model.layers.2.mlp.experts." + std::to_string(expert);
    return {module + ".gate_proj.weight", module + ".up_proj.weight", module + ".down_proj.weight"};
  }

  Model model_{read_model_source("tests/reference/deepseek_v3")};
  Layout layout_{.lanes = 2,
                 .expert_sets = 2,
                 .balancing = {16, 10, 1},
                 .stage_layers = {{0, 4}},
                 .limits = {4, 64, 8, 32, 16}};
  ExpertPlacement placement_{4, default_placement(16, 16, 2)};
  Shard shard_;
  std::vector<int32_t> memory_;
};

TEST_F(Label, AMoveCountsOnlyOnceItHasEnded) {
  ArenaLabel label(memory_.data(), shard_);
  EXPECT_FALSE(label.loaded());
  label.end_loading();
  EXPECT_TRUE(missing().empty());
  const ExpertMove move = swap(3, 12);
  EXPECT_EQ(missing(), tensors_of(12));
  label.begin_move(move);
  EXPECT_EQ(missing(), tensors_of(12));
  label.end_move(move);
  EXPECT_TRUE(missing().empty());
}

TEST_F(Label, APlaceThatALaterMoveIsOverwritingHoldsNothing) {
  ArenaLabel label(memory_.data(), shard_);
  label.end_loading();
  const ExpertMove first = swap(3, 12);
  const ExpertMove second = swap(3, 9);
  label.begin_move(first);
  label.begin_move(second);
  label.end_move(first);
  swap(3, 9);  // The leader has gone back to the placement after the first.
  EXPECT_EQ(missing(), tensors_of(12));
}

}  // namespace
}  // namespace lockstep
