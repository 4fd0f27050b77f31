#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/attention_cases.h"
#include "base/random.h"

// The indexer, and attention over what it selects.
namespace lockstep::test {
namespace {

using enum Bench::Role;

Platform with_fp8_plane(Platform platform) {
  platform.cache = DType::kF8E4M3;
  return platform;
}

struct IndexShape {
  int64_t top_k = 0;
  int32_t heads = 64;
  int32_t head_dim = 128;
  int32_t rope_dim = 64;
  int fp8_roundings = 0;  // Of the queries.
  float rope_scale = 1.1F;
};

// The key lies at `k_column` of `k`.
op::Indexer add_indexer(Bench& bench, const IndexShape& shape, BufferId k, int32_t k_column) {
  // Queries are rounded once turned, and may be again once weighted.
  const Bench::Spec selection{
      .dtype = DType::kI32, .roundings = 2, .fp8_roundings = shape.fp8_roundings};
  const op::Indexer op{
      .q = bench.input(int64_t{shape.heads} * shape.head_dim),
      .k = k,
      .head_weights = bench.activation(kInput, "weights", shape.heads, {.dtype = DType::kF32}),
      .k_norm = bench.vector(shape.head_dim),
      .k_bias = bench.vector(shape.head_dim, 0.2F),
      .cache = bench.plane(shape.head_dim, 2),
      .selection = bench.activation(kOutput, "selection", shape.top_k, selection),
      .rope = bench.rope(shape.rope_dim, shape.rope_scale, /*adjacent_pairs=*/false),
      .k_column = k_column,
      .heads = shape.heads,
      .head_dim = shape.head_dim,
      .scale = 0.011F,
      .epsilon = 0.1F};
  bench.add("indexer", op);
  return op;
}

op::Indexer add_indexer(Bench& bench, const IndexShape& shape) {
  const BufferId k = bench.input(96 + shape.head_dim + 8);
  for (float& value : bench[k].values) value += 0.5F;  // A mean for the norm to remove.
  return add_indexer(bench, shape, k, 96);
}

void check_sparse(const Platform& platform, const IndexShape& shape,
                  const std::vector<Work>& steps) {
  Bench bench(platform, fmt::format("top {} by {} heads", shape.top_k, shape.heads), steps);
  add_indexer(bench, shape);
  bench.check_all();
}

// Contexts lie on both sides of 64, which is the cases' top_k and a page on CUDA.
std::vector<Work> sparse_decode_steps() {
  return {decodes(1),
          decodes(1, 700),
          {{62, 1}, {63, 1}, {64, 1}, {15, 1}, {128, 1}, {300, 1}, kPadding, kPadding},
          decodes(17, 1, 15),
          {kPadding, kPadding}};
}

std::vector<Work> sparse_prompt_steps() {
  return {{{0, 2}}, {{0, 131}}, {{70, 1}, {0, 1}, {0, 17}, {61, 36}, {128, 3}}, {{300, 20}}};
}

TEST_P(Ops, IndexerDecode) {
  check_sparse(GetParam(), {64}, sparse_decode_steps());
  if (on_cpu()) check_sparse(GetParam(), {5, 3, 10, 4}, sparse_decode_steps());
}

TEST_P(Ops, IndexerPrompts) {
  check_sparse(GetParam(), {64}, sparse_prompt_steps());
  if (on_cpu()) check_sparse(GetParam(), {5, 3, 10, 4}, sparse_prompt_steps());
}

TEST_P(Ops, IndexerOverFp8Keys) {
  const Platform platform = with_fp8_plane(GetParam());
  for (const std::vector<Work>& steps : {sparse_decode_steps(), sparse_prompt_steps()}) {
    check_sparse(platform, {.top_k = 64, .fp8_roundings = 1}, steps);
    if (on_cpu()) check_sparse(platform, {5, 3, 24, 4}, steps);
  }
}

TEST_P(LargeOps, IndexerOverChainsOfDrafts) {
  for (const bool fp8 : {false, true}) {
    for (const int32_t stride : {2, 4, 6}) {
      const Work work = {{62, stride}, {127, stride}, {300, 1}, {510, stride - 1}, kPadding};
      Bench bench(fp8 ? with_fp8_plane(GetParam()) : GetParam(),
                  fmt::format("chains of {}", stride), {room_for_chains(work, stride)});
      add_indexer(bench, {.top_k = 64, .fp8_roundings = fp8 ? 1 : 0});
      bench.check(make_chains(work, stride, 1, GetParam().page_size));
    }
  }
}

// One weight of the norm is 4,000 times the others, or all are small.
TEST_P(Ops, IndexerOverFp8KeysOfAnySize) {
  for (const bool outlier : {true, false}) {
    Bench bench(with_fp8_plane(GetParam()), outlier ? "outlier" : "small",
                {decodes(3, 100, 150), {{61, 70}}});
    const op::Indexer op = add_indexer(bench, {.top_k = 64, .fp8_roundings = 1});
    if (outlier) {
      bench[op.k_norm][0][70] = 4000;
    } else {
      for (const BufferId id : {op.k_norm, op.k_bias}) {
        for (float& value : bench[id].values) value *= 1e-3F;
      }
    }
    bench.magnify_cached(op.cache, {0, op.head_dim}, outlier ? 350 : 1e-3F);
    bench.check_all();
  }
}

// These queries do not turn, and their transforms are one number times 0 or a power of two. FP8
// changes all of those by the same factor, so the selection must be as good as without it.
TEST_P(Ops, IndexerOverFp8KeysWithExactQueries) {
  Bench bench(with_fp8_plane(GetParam()), "",
              {decodes(5, 62, 1), decodes(4, 700, 333), {{3000, 1}, {0, 131}, {1015, 21}}});
  const op::Indexer op = add_indexer(bench, {.top_k = 64, .heads = 61, .rope_scale = 1});
  std::ranges::fill(bench[op.rope.frequencies].values, 0);
  std::vector<float>& queries = bench[op.q].values;
  for (size_t i = 0; i < queries.size(); ++i) {
    int sum = 0;
    for (size_t j = 0; j < 128; ++j) {
      const int transformed = static_cast<int>(random_bits(i / 128, j) % 5) - 2;
      sum += std::popcount(i & j) % 2 == 0 ? transformed : -transformed;
    }
    queries[i] = std::ldexp(static_cast<float>(sum), -static_cast<int>(i / 128 % 3));
  }
  bench.check_all();
}

TEST_P(Ops, IndexerBreaksTiesByPosition) {
  for (const bool fp8 : {false, true}) {
    Bench bench(fp8 ? with_fp8_plane(GetParam()) : GetParam(), fp8 ? "FP8" : "",
                {decodes(3, 200, 450), {{90, 1}, {500, 9}}});
    const op::Indexer op = add_indexer(bench, {.top_k = 64, .fp8_roundings = fp8 ? 1 : 0});
    bench.repeat_cached(op.cache, 7);
    // Every score of this row is zero, of either sign.
    for (int h = 0; h < op.heads; ++h) bench[op.head_weights][1][h] = h % 2 == 0 ? -0.0F : 0.0F;
    bench.check_all();
  }
}

// From 32 times top_k on, CUDA first selects spans of 16 positions.
TEST_P(Cuda, IndexerOverLongContexts) {
  for (const bool fp8 : {false, true}) {
    const Platform platform = fp8 ? with_fp8_plane(GetParam()) : GetParam();
    const IndexShape shape{.top_k = 64, .heads = 8, .fp8_roundings = fp8 ? 1 : 0};
    check_sparse(platform, shape, {decodes(19, 2046, 1), {{70001, 1}, {2040, 30}, {9000, 9}}});

    const Work work = {{2046, 4}, {3005, 4}, {5000, 2}, kPadding};
    Bench chains(platform, "chains", {room_for_chains(work, 4)});
    add_indexer(chains, shape);
    chains.check(make_chains(work, 4, 1, platform.page_size));
  }
}

// More scores, and more spans, are equal than shared memory holds.
TEST_P(Cuda, IndexerBreaksManyTiesByPosition) {
  for (const int64_t top_k : {64, 700}) {
    Bench bench(GetParam(), fmt::format("top {}", top_k),
                {{{9002, 1}, {100'003, 1}, {20000, 1}, {110'000, 1}}});
    const op::Indexer op = add_indexer(bench, {.top_k = top_k, .heads = 8});
    bench.repeat_cached(op.cache, 67);
    for (const int row : {0, 1}) std::fill_n(bench[op.head_weights][row], op.heads, 0.0F);
    bench.check_all();
  }
}

TEST_P(Ops, IndexerSelectsValidPositionsForNanScores) {
  for (const bool fp8 : {false, true}) {
    Bench bench(fp8 ? with_fp8_plane(GetParam()) : GetParam(), fp8 ? "FP8" : "",
                {decodes(5, 200, on_cpu() ? 1 : 1100), {{100, 5}}});
    const op::Indexer op = add_indexer(bench, {.top_k = 64, .fp8_roundings = fp8 ? 1 : 0});
    bench[op.q][0][3] = NAN;
    bench[op.head_weights][1][3] = NAN;
    bench[op.head_weights][2][3] = INFINITY;
    bench[op.k][3][op.k_column] = NAN;
    bench.check_all();
  }
}

TEST_P(LargeOps, IndexerAtV32Size) {
  check_sparse(GetParam(), {2048},
               {{{2046, 1}, {2047, 1}, {2048, 1}, {9000, 1}, kPadding},
                {{5, 1}, {2040, 20}, {4500, 3}},
                decodes(1, 40000)});
}

// Positions as an Indexer leaves them, but chosen at random.
void select_randomly(const Batch& batch, Matrix& selection) {
  for (int64_t t = 0; t < batch.extents.tokens; ++t) {
    std::vector<float> positions(batch.cache_rows[t] < 0 ? 0 : batch.positions[t] + 1);
    std::iota(positions.begin(), positions.end(), 0.0F);
    std::ranges::sort(positions, {}, [&](float p) { return random_bits(t, static_cast<int>(p)); });
    positions.resize(std::min<size_t>(positions.size(), selection.cols));
    std::ranges::sort(positions);
    positions.resize(selection.cols, -1);
    std::ranges::copy(positions, selection[t]);
  }
}

void check_sparse(const Platform& platform, const MlaShape& shape, int64_t top_k,
                  const std::vector<Work>& steps) {
  Bench bench(platform,
              fmt::format("{} heads on {} of {}", shape.heads, top_k, name_of(platform.cache)),
              steps);
  const BufferId in = bench.input(shape.in_cols());
  op::MlaAttention op =
      attention(bench, shape, in, bench.output(shape.out_cols(), kAttentionRoundings));
  op.selection = bench.activation(kInput, "selection", top_k, {.dtype = DType::kI32});
  bench.add("mla", op);
  for (const Batch& batch : bench.batches()) {
    select_randomly(batch, bench[op.selection]);
    bench.check(batch);
  }
}

TEST_P(Ops, SparseMlaDecode) {
  check_sparse(GetParam(), MlaShape{4}, 64, sparse_decode_steps());
  check_sparse(with_fp8_plane(GetParam()), MlaShape{16}, 128, sparse_decode_steps());
  if (on_cpu()) check_sparse(GetParam(), MlaShape{5, true, 21, 6, 11, 7}, 5, sparse_decode_steps());
}

TEST_P(Ops, SparseMlaPrompts) {
  check_sparse(GetParam(), MlaShape{3}, 64, sparse_prompt_steps());
  check_sparse(with_fp8_plane(GetParam()), MlaShape{1}, 128, sparse_prompt_steps());
  if (on_cpu())
    check_sparse(GetParam(), MlaShape{5, true, 21, 6, 11, 7}, 70, sparse_prompt_steps());
}

// CUDA has other projections for them, and expands no prompt.
TEST_P(LargeOps, SparseMlaWithGlmsHeads) {
  const auto glm = [](int32_t heads) { return MlaShape{heads, true, 512, 64, 192, 256}; };
  check_sparse(GetParam(), glm(3), 64, sparse_decode_steps());
  check_sparse(GetParam(), glm(2), 64, sparse_prompt_steps());
  check_sparse(with_fp8_plane(GetParam()), glm(1), 128, sparse_prompt_steps());
  if (on_cpu()) return;
  check_sparse(GetParam(), glm(64), 128, {decodes(40, 1, 7), {{200, 1}, {0, 140}, {120, 11}}});
}

TEST_P(LargeOps, SparseMlaAtV32Size) {
  const std::vector<Work> steps = {{{5000, 1}, {130, 1}, kPadding}, {{7, 1}, {2046, 3}}};
  check_sparse(GetParam(), MlaShape{128}, 2048, steps);
  check_sparse(with_fp8_plane(GetParam()), MlaShape{16}, 2048, steps);
}

// As in a model, the indexer's key and the latent lie in one buffer.
TEST_P(Ops, IndexerFeedsMlaInAGraph) {
  const MlaShape shape{4};
  Bench bench(GetParam(), "",
              {{kPadding, kPadding, kPadding}, decodes(3, 20, 150), {{900, 1}, {64, 1}, kPadding}});
  const BufferId fused = bench.input(128 + shape.latent_dim + shape.rope_dim);
  const BufferId q = bench.input(shape.q_cols());
  op::MlaAttention op =
      attention(bench, shape, q, bench.output(shape.out_cols(), kAttentionRoundings));
  op.kv = fused;
  op.kv_column = 128;
  op.selection = add_indexer(bench, {64}, fused, 0).selection;
  bench.add("mla", op);
  bench.check_all(/*replay=*/true);
}

}  // namespace
}  // namespace lockstep::test
