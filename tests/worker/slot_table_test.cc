#include "worker/slot_table.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "base/random.h"

namespace lockstep {
namespace {

// Rank 2 samples for lane 1, and rank 3 is its partner.
SlotTable table_of(int rank = 2) {
  const Layout layout{.lanes = 2,
                      .lane_width = 2,
                      .stage_layers = {{0, 1}},
                      .limits = {.page_size = 2, .max_running = 3}};
  return {layout, {rank}, 8};
}

StepShape shape_of(int64_t step, LaneRows rows, ShapeClass shape_class = ShapeClass::kMixed) {
  return {.epoch = 5, .step = step, .shape_class = shape_class, .lanes = {{10, 0}, rows}};
}

LaneDelta one_token_prompt(int slot, PageId page) {
  return {.admissions = {{{slot}, {9}, 1}},
          .appends = {{{slot}, {page}}},
          .rows = {{.slot = {slot}, .length = 1, .sample = true}}};
}

TEST(SlotTable, PutsSingleTokensFirstAndSamplesInTheOrderOfTheRows) {
  SlotTable table = table_of();
  const SamplingParams sampling{.temperature = 0.5F, .top_k = 4, .seed = 77, .top_logprobs = 2};
  const Batch& batch = table.begin_step(
      shape_of(1, {4, 3}), {.admissions = {{{2}, {11, 12, 13}, 3, sampling}, {{0}, {21}, 1}},
                            .appends = {{{2}, {{5, 1}, {3, 1}}}, {{0}, {{7, 1}}}},
                            .rows = {{.slot = {2}, .length = 3, .scores = 1, .sample = true},
                                     {.slot = {0}, .length = 1, .sample = true}}});
  EXPECT_EQ(batch.extents.tokens, 4);
  EXPECT_EQ(batch.tokens, (std::vector{21, 11, 12, 13}));
  EXPECT_EQ(batch.positions, (std::vector{0, 0, 1, 2}));
  EXPECT_EQ(batch.cache_rows, (std::vector<int64_t>{14, 10, 11, 6}));
  EXPECT_EQ(batch.pages, (std::vector{7, 5, 3}));
  EXPECT_EQ(batch.sequences.at(1).first_page, 1);

  ASSERT_EQ(batch.samples.size(), 3);
  const SampleRow& score = batch.samples[0];
  EXPECT_EQ(std::tuple(score.token_row, score.given, score.slot, score.top_logprobs),
            std::tuple(2, 13, -1, 2));
  const SampleRow& choice = batch.samples[1];
  EXPECT_EQ(std::tuple(choice.token_row, choice.slot, choice.temperature, choice.top_k),
            std::tuple(3, 2, 0.5F, 4));
  EXPECT_EQ(choice.noise_key, sampling_key(77, 3));
  EXPECT_EQ(batch.samples[2].token_row, 0);
}

TEST(SlotTable, PadsTheBatchButNotTheResult) {
  SlotTable table = table_of();
  table.begin_step(shape_of(1, {1, 1}), one_token_prompt(1, {4, 1}));
  const Batch& batch =
      table.begin_step(shape_of(2, {3, 3}, ShapeClass::kDecode),
                       {.rows = {{.slot = {1}, .position = 1, .length = 1, .sample = true}}});
  EXPECT_EQ(batch.tokens, (std::vector{~1, 0, 0}));
  EXPECT_EQ(batch.cache_rows, (std::vector<int64_t>{9, -1, -1}));
  EXPECT_EQ(batch.sequences.at(2).context, 0);
  EXPECT_EQ(batch.samples.at(2).slot, -1);

  EXPECT_EQ(table.end_step({.samples = {{3}}}).step, 1);
  const StepResult result = table.end_step({.samples = {{4}, {0}, {0}}});
  EXPECT_EQ(std::tuple(result.epoch, result.step, result.lane), std::tuple(5U, 2, 1));
  ASSERT_EQ(result.samples.size(), 1);
  EXPECT_EQ(result.samples[0].token, 4);

  const Batch padding = padding_batch(shape_of(0, {2, 2}, ShapeClass::kDecode), 1);
  EXPECT_EQ(padding.cache_rows, (std::vector<int64_t>{-1, -1}));
}

TEST(SlotTable, ARankThatDoesNotSampleNeedsNoSamples) {
  SlotTable table = table_of(3);
  EXPECT_EQ(table.begin_step(shape_of(1, {1, 1}), one_token_prompt(1, {4, 1})).samples.at(0).slot,
            1);
  EXPECT_TRUE(table.end_step({}).samples.empty());
}

TEST(SlotTable, MergesBiasPenaltiesAndBannedStopsIntoOneEditForEachToken) {
  SlotTable table = table_of();
  const SamplingParams sampling{.frequency_penalty = 0.25F,
                                .presence_penalty = 1,
                                .repetition_penalty = 2,
                                .logit_bias = {{8, 3}, {1, -1}},
                                .stop_tokens = {4},
                                .min_tokens = 3};
  const Batch& batch =
      table.begin_step(shape_of(1, {4, 1}), {.admissions = {{{0}, {8, 6, 8, 8}, 2, sampling}},
                                             .appends = {{{0}, {{0, 1}, {1, 1}}}},
                                             .rows = {{.slot = {0}, .length = 4, .sample = true}}});
  using Edit = std::tuple<Token, float, float>;
  std::vector<Edit> edits(batch.edits.size());
  std::ranges::transform(batch.edits, edits.begin(),
                         [](const LogitEdit& e) { return Edit{e.token, e.penalty, e.bias}; });
  constexpr float kBanned = -std::numeric_limits<float>::infinity();
  EXPECT_EQ(edits, (std::vector<Edit>{{1, 1, -1}, {4, 1, kBanned}, {6, 2, 0}, {8, 2, 1.5F}}));
}

TEST(SlotTable, AbortsOnAStalePage) {
  SlotTable table = table_of();
  table.begin_step(shape_of(1, {1, 1}), one_token_prompt(0, {4, 1}));
  EXPECT_DEATH(table.begin_step(shape_of(2, {1, 1}), one_token_prompt(1, {4, 1})), "generation");
  table.begin_step(shape_of(2, {1, 1}), one_token_prompt(1, {4, 2}));
  const LaneDelta former_owner{.rows = {{.slot = {0}, .position = 1, .length = 1, .sample = true}}};
  EXPECT_DEATH(table.begin_step(shape_of(3, {1, 1}), former_owner), "generation");
}

}  // namespace
}  // namespace lockstep
