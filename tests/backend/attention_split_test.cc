#include <string>

#include "backend/attention_cases.h"
#include "support/errors.h"

// Batches that reach each way in which the CUDA kernels divide attention and join its parts.
namespace lockstep::test {
namespace {

template <class Shape>
BufferId add_attention(Bench& bench, const Shape& shape) {
  const BufferId in = bench.input(shape.in_cols());
  const BufferId out = bench.output(shape.out_cols(), kAttentionRoundings);
  bench.add("attention", attention(bench, shape, in, out));
  return out;
}

// Also that a second run of the last step gives the same bits.
template <class Shape>
void check_split(const Platform& platform, const Shape& shape, const std::vector<Work>& steps) {
  Bench bench(platform, std::to_string(shape.heads) + " heads", steps);
  const BufferId out = add_attention(bench, shape);
  bench.check_all();

  const Batch& last = bench.batches().back();
  const Matrix first = bench.read(out, last.extents.tokens);
  bench.prepare(last);
  bench.submit(last);
  bench.collect();
  EXPECT_TRUE(bench.read(out, last.extents.tokens).values == first.values);
}

// One long context among short ones and padding, past the first 32 rows.
Work lopsided_rows() {
  Work work = decodes(40, 0, 3);
  work[5] = work[6] = work[32] = kPadding;
  work[35].cached = 6000;
  return work;
}

Work many_prompts() {
  Work work;
  for (int32_t i = 0; i < 70; ++i) work.push_back({i % 7 * 11, 2 + i % 3});
  return work;
}

TEST_P(Cuda, AttentionSharesOutLopsidedRows) {
  check_split(GetParam(), MlaShape{20}, {lopsided_rows(), decodes(2, 5000, 700)});
  check_split(GetParam(), GqaShape{36, 2, 128}, {lopsided_rows(), decodes(1, 9000)});
}

TEST_P(Cuda, AttentionJoinsThePiecesOfAContext) {
  // With so few new tokens, contexts are expanded 256 keys at a time, and then 1,280.
  check_split(GetParam(), MlaShape{2},
              {{{250, 20}}, {{236, 20}}, {{256, 20}}, {{500, 13}, {760, 7}}});
  check_split(GetParam(), MlaShape{1}, {{{1140, 150}}, {{1200, 150}}});
}

TEST_P(Cuda, AttentionTakesALongContextAFewHeadsAtATime) {
  Platform small = GetParam();
  small.multiprocessors = 1;
  // All 11 heads have room for 256 keys, 6 for 384, 3 for 896, and 2 for 1,408.
  check_split(small, MlaShape{11}, {{{300, 20}}, {{800, 20}}, {{40, 1}, {1900, 12}, {0, 7}}});
}

TEST_P(Cuda, AttentionTakesManyPromptsAndLongOnes) {
  check_split(GetParam(), MlaShape{2}, {many_prompts(), {{0, 128}, {0, 129}, {100, 420}}});
  check_split(GetParam(), GqaShape{18, 2, 64}, {many_prompts(), {{650, 130}}});
}

// The last tile of queries has no neighbour, and the short prompt's pair has only one.
TEST_P(Cuda, AttentionPairsTheBlocksOfLongContexts) {
  check_split(GetParam(), MlaShape{1}, {{{7900, 300}, {0, 5}}, {{8192, 2}}, {{8700, 640}}});
}

TEST_P(Cuda, AttentionRefusesShapesWithoutAKernel) {
  const auto bind = [](const Platform& platform, const auto& shape) {
    Bench bench(platform, "", {decodes(1)});
    add_attention(bench, shape);
    bench.backend();
  };
  Platform small_pages = GetParam();
  small_pages.page_size = 16;
  EXPECT_TRUE(fails_with([&] { bind(small_pages, MlaShape{1}); }, {"--page-size 64"}));
  EXPECT_TRUE(fails_with([&] { bind(GetParam(), GqaShape{2, 1, 96}); }, {"not 96"}));
  EXPECT_TRUE(fails_with([&] { bind(GetParam(), MlaShape{1, true, 256}); }, {"--device cpu"}));
}

}  // namespace
}  // namespace lockstep::test
