#include <fmt/core.h>

#include "backend/attention_cases.h"
#include "base/range.h"

// Batches that reach each way in which CUDA divides latent attention among heads, and the indexer's
// work among blocks, passes and launches.
namespace lockstep::test {
namespace {

using enum Bench::Role;

class LatentOps : public Ops {};

// With fewer heads, many scores would be an exact zero that rounding can lift.
op::Indexer add_indexer(Bench& bench, int64_t top_k, bool adjacent_pairs = false) {
  constexpr int32_t kHeads = 17;
  constexpr int32_t kDim = 128;
  op::Indexer op{.heads = kHeads, .head_dim = kDim, .scale = 0.02F, .epsilon = 0.1F};
  op.q = bench.input(int64_t{kHeads} * kDim);
  op.k = bench.input(kDim);
  op.head_weights = bench.activation(kInput, "weights", kHeads, {.dtype = DType::kF32});
  op.k_norm = bench.vector(kDim);
  op.k_bias = bench.vector(kDim, 0);
  op.cache = bench.plane(kDim, 2);
  op.rope = bench.rope(64, 1, adjacent_pairs);
  const int fp8_roundings = bench.buffer(op.cache).dtype == DType::kF8E4M3 ? 1 : 0;
  op.selection =
      bench.activation(kOutput, "chosen", top_k,
                       {.dtype = DType::kI32, .roundings = 2, .fp8_roundings = fp8_roundings});
  bench.add("indexer", op);
  return op;
}

void select_evenly(const Batch& batch, Matrix& selection) {
  for (int64_t t = 0; t < batch.extents.tokens; ++t) {
    const int64_t visible = batch.cache_rows[t] < 0 ? 0 : batch.positions[t] + 1;
    for (int64_t i = 0; i < selection.cols; ++i) {
      const Range stretch = split(visible, selection.cols, i);
      selection[t][i] =
          stretch.empty() ? -1 : static_cast<float>(stretch.begin + t % stretch.size());
    }
  }
}

// A `top_k` of 0 means dense attention.
void check_mla(Platform platform, DType cache, int32_t heads, int64_t top_k,
               const std::vector<Work>& steps) {
  platform.cache = cache;
  Bench bench(platform, fmt::format("{} heads over {}", heads, name_of(cache)), steps);
  const MlaShape shape{heads};
  op::MlaAttention op = attention(bench, shape, bench.input(shape.in_cols()),
                                  bench.output(shape.out_cols(), kAttentionRoundings));
  if (top_k > 0) op.selection = bench.activation(kInput, "chosen", top_k, {.dtype = DType::kI32});
  bench.add("mla", op);
  for (const Batch& batch : bench.batches()) {
    if (top_k > 0) select_evenly(batch, bench[op.selection]);
    bench.check(batch);
  }
}

// 128 heads over 7, 5, 3 and 2 ranks, and counts that leave a second block partly empty.
TEST_P(LatentOps, UnevenShardsOfHeads) {
  const std::vector<Work> steps = {{{700, 1}, kPadding, {63, 1}}, decodes(6, 0, 40), {{90, 5}}};
  for (const int32_t heads : {19, 43, 65}) check_mla(GetParam(), DType::kBF16, heads, 0, steps);
  for (const int32_t heads : {26, 64, 100}) check_mla(GetParam(), DType::kF8E4M3, heads, 0, steps);
}

TEST_P(LatentOps, UnevenShardsOfHeadsSelect) {
  const std::vector<Work> steps = {{{700, 1}, kPadding, {63, 1}}, {{200, 1}, {146, 7}, {300, 2}}};
  for (const int32_t heads : {11, 22}) check_mla(GetParam(), DType::kBF16, heads, 150, steps);
  for (const int32_t heads : {2, 42}) check_mla(GetParam(), DType::kF8E4M3, heads, 150, steps);
}

// Blocks take several rows each, some of them whole, and the projections are the tall ones.
TEST_P(LatentOps, ManyDecodeRows) {
  Work work = decodes(280, 0);
  for (int32_t row = 0; row < 280; row += 9) work[row].cached = row;
  work[3] = work[279] = kPadding;
  check_mla(GetParam(), DType::kBF16, 33, 0, {work});
  check_mla(GetParam(), DType::kF8E4M3, 2, 0, {work});
}

// A warpgroup of the projections gets a second tile of rows.
TEST_P(LatentOps, ManySelectingRows) {
  check_mla(GetParam(), DType::kF8E4M3, 67, 8, {{{0, 280}}});
}

TEST_P(LatentOps, RunsOfSelectingRows) {
  check_mla(GetParam(), DType::kBF16, 17, 70, {{{60, 30}, {100, 9}, {0, 75}, {0, 20}, {69, 2}}});
}

TEST_P(LatentOps, IndexerWithAdjacentPairs) {
  for (Platform platform = GetParam(); const DType cache : {DType::kBF16, DType::kF8E4M3}) {
    platform.cache = cache;
    Bench bench(platform, std::string(name_of(cache)),
                {decodes(3, 10, 300), {{0, 50}, {1000, 30}}});
    add_indexer(bench, 33, /*adjacent_pairs=*/true);
    bench.check_all();
  }
}

// So many positions tie that their ranks must be told apart before they fit into shared memory.
TEST_P(LatentOps, IndexerAmongManyTies) {
  Bench bench(GetParam(), "", {decodes(2, 30'000, 9000), {{20'000, 3}}});
  bench.repeat_cached(add_indexer(bench, 2048).cache, 2);
  bench.check_all();
}

// The scores of so many rows, at this context, do not fit into the scratch memory at once.
TEST_P(LatentOps, IndexerAt128kTokens) {
  Work work = decodes(520, 100);
  work[400].cached = 131'071;
  for (Platform platform = GetParam(); const DType cache : {DType::kBF16, DType::kF8E4M3}) {
    platform.cache = cache;
    Bench bench(platform, std::string(name_of(cache)), {work, {{131'068, 4}}});
    add_indexer(bench, 64);
    bench.check_all();
  }
}

INSTANTIATE_TEST_SUITE_P(, LatentOps, ::testing::ValuesIn(platforms_on(Device::kCuda)),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace lockstep::test
