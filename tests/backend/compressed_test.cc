// Attention over a window and compressed entries, and the indexer that chooses among those.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "backend/attention_cases.h"
#include "backend/compare.h"
#include "base/random.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

using enum Bench::Role;

constexpr int32_t kOverlappingRatio = 4;

// The defaults are DeepSeek-V4's, which is all that CUDA takes.
struct CompressedShape {
  int32_t heads = 8;
  int32_t ratio = 0;  // 0 for a window alone. With kOverlappingRatio there is a selection.
  int64_t top_k = 512;
  int32_t head_dim = 512;
  int32_t rope_dim = 64;
  int32_t window = 128;
  int32_t page_size = 256;
  int32_t window_page_size = 16;
  int32_t index_heads = 64;
  int32_t index_dim = 128;

  bool selects() const { return ratio == kOverlappingRatio; }
};

// Its pages, window and blocks all end at different places.
constexpr CompressedShape odd_shape(int32_t ratio) {
  return {.heads = 3,
          .ratio = ratio,
          .top_k = 5,
          .head_dim = 70,
          .rope_dim = 4,
          .window = 7,
          .page_size = 12,
          .window_page_size = 3,
          .index_heads = 3,
          .index_dim = 12};
}

// The ops of one layer, on a Bench with the cache groups that a model gives them.
class CompressedCase {
 public:
  CompressedCase(Platform platform, const CompressedShape& shape, bool fp8,
                 const std::vector<Work>& steps, bool skips_middles = false)
      : bench(fitted(std::move(platform), shape, fp8),
              fmt::format("{} heads of {}, ratio {}{}", shape.heads, shape.head_dim, shape.ratio,
                          fp8 ? ", FP8" : ""),
              steps,
              {{{shape.window_page_size, std::max(shape.window, shape.ratio)},
                {kOverlappingRatio, 2 * kOverlappingRatio}},
               skips_middles}),
        shape_(shape),
        rope_(bench.rope(shape.rope_dim, 1.1F, /*adjacent_pairs=*/true)),
        // Attention's values and gates, the indexer's, and the weights of its heads.
        pairs_(bench.activation(kInput, "pairs", weights_column() + shape.index_heads,
                                {.dtype = DType::kF32})) {}

  op::CompressedIndexer add_indexer() {
    const Bench::Spec selection{
        .dtype = DType::kI32, .roundings = 2, .fp8_roundings = bench.caches_fp8() ? 1 : 0};
    const op::CompressedIndexer op{
        .q = bench.input(int64_t{shape_.index_heads} * shape_.index_dim),
        .keys = compressor(shape_.index_dim, 4 * shape_.head_dim),
        .cache = bench.placed(bench.plane(shape_.index_dim, 2), 0, shape_.ratio),
        .selection = bench.activation(kOutput, "selection", shape_.top_k, selection),
        .rope = rope_,
        .weights_column = weights_column(),
        .heads = shape_.index_heads,
        .head_dim = shape_.index_dim,
        .scale = 0.011F,
        .epsilon = 0.1F};
    bench.add("indexer", op);
    selection_ = op.selection;
    return op;
  }

  // It takes the indexer's selection if there is one, and otherwise check() draws it.
  op::CompressedAttention add_attention(Bench::Role output = kOutput, op::WindowUse use = {}) {
    const int64_t cols = int64_t{shape_.heads} * shape_.head_dim;
    op::CompressedAttention op{
        .q = bench.input(cols),
        .kv = bench.input(128 + shape_.head_dim),
        .kv_norm = bench.vector(shape_.head_dim),
        .sinks = bench.vector(shape_.heads, 4, 2),  // Some outweigh all that their heads see.
        .recent = vectors(1, 1),
        .out = bench.activation(output, "out", cols, {.roundings = kAttentionRoundings}),
        .rope = rope_,
        .kv_column = 128,
        .heads = shape_.heads,
        .head_dim = shape_.head_dim,
        .window = shape_.window,
        .softmax_scale = 1.8F / std::sqrt(static_cast<float>(shape_.head_dim)),
        .epsilon = 0.1F};
    if (shape_.ratio > 0) {
      op.compressor = compressor(shape_.head_dim, 0);
      op.entries = vectors(0, shape_.ratio);
    }
    if (shape_.selects() && !selection_.valid()) {
      drawn_ = selection_ =
          bench.activation(kInput, "selection", shape_.top_k, {.dtype = DType::kI32});
    }
    op.selection = selection_;
    op.use = use;
    if (use == op::WindowUse::kBlock) --op.window;  // It counts only earlier positions.
    if (use == op::WindowUse::kStoreOnly) {
      op.q = op.sinks = op.out = {};
      op.heads = op.window = 0;
    }
    bench.add("attention", op);
    return op;
  }

  void check(const Batch& batch, bool replay = false) {
    if (drawn_.valid()) draw_selection(batch);
    bench.check(batch, replay);
  }
  void check_all(bool replay = false) {
    for (const Batch& batch : bench.batches()) check(batch, replay);
  }

  Bench bench;

 private:
  static Platform fitted(Platform platform, const CompressedShape& shape, bool fp8) {
    platform.page_size = shape.page_size;
    if (fp8) platform.cache = DType::kF8E4M3;
    return platform;
  }

  int32_t weights_column() const { return 4 * (shape_.head_dim + shape_.index_dim); }

  op::Compressor compressor(int64_t dim, int32_t column) {
    const int64_t width = shape_.selects() ? 2 * dim : dim;
    const BufferId pending = bench.plane(2 * width, 0, 0, DType::kF32);
    return {pairs_, bench.table(shape_.ratio, width, 1), bench.vector(dim),
            bench.placed(pending, shape_.selects() ? 2 : 1), column};
  }

  op::VectorCache vectors(int32_t group, int32_t tokens_per_row) {
    const auto plane = [&](int64_t cols, std::optional<DType> dtype) {
      return bench.placed(bench.plane(cols, 2, 64, dtype), group, tokens_per_row);
    };
    if (!bench.caches_fp8()) return {plane(shape_.head_dim, {})};
    return {plane(shape_.head_dim - shape_.rope_dim, {}), plane(shape_.rope_dim, DType::kBF16)};
  }

  void draw_selection(const Batch& batch) {
    for (int64_t t = 0; t < batch.extents.tokens; ++t) {
      std::vector<float> entries((batch.positions[t] + 1) / shape_.ratio);
      std::iota(entries.begin(), entries.end(), 0.0F);
      std::ranges::sort(entries, {}, [&](float j) { return random_bits(t, static_cast<int>(j)); });
      entries.resize(std::min<size_t>(entries.size(), shape_.top_k));
      std::ranges::sort(entries);
      entries.resize(shape_.top_k, -1);
      std::ranges::copy(entries, bench[drawn_][t]);
    }
  }

  CompressedShape shape_;
  op::Rope rope_;
  BufferId pairs_;
  BufferId selection_;
  BufferId drawn_;
};

// Calls `check(ratio, fp8)` for each kind of layer and cache.
template <class Check>
void for_each_kind(int32_t large_ratio, Check check) {
  for (const int32_t ratio : {0, kOverlappingRatio, large_ratio}) {
    for (const bool fp8 : {false, true}) check(ratio, fp8);
  }
}

void check_compressed(const Platform& platform, const CompressedShape& shape, bool fp8,
                      const std::vector<Work>& steps) {
  CompressedCase layer(platform, shape, fp8, steps);
  layer.add_attention();
  layer.check_all();
}

std::vector<Work> odd_steps() {
  return {decodes(27), {{200, 1}, kPadding}, {{0, 41}}, {{11, 1}, {5, 2}, {3, 10}, {22, 19}}};
}

TEST_P(Ops, CompressedAttentionOnBothSidesOfEveryBoundary) {
  if (on_cpu()) {
    return for_each_kind(6, [](int32_t ratio, bool fp8) {
      check_compressed(GetParam(), odd_shape(ratio), fp8, odd_steps());
    });
  }
  for_each_kind(128, [](int32_t ratio, bool fp8) {
    check_compressed(GetParam(), {.ratio = ratio}, fp8,
                     {decodes(9),
                      decodes(7, 124, 1),
                      decodes(6, 253, 1),
                      decodes(7, 2046, 1),
                      {{0, 3}},
                      {{0, 128}},
                      {{0, 300}},
                      {{127, 130}},
                      {{2040, 20}},
                      {{383, 1}, {0, 1}, {0, 17}, {126, 2}, {250, 7}, {1001, 140}}});
  });
}

TEST_P(LargeOps, CompressedAttentionAtV4Size) {
  const std::vector<Work> steps = {{{127, 1}, {2051, 1}, kPadding}, {{2, 1}, {253, 4}}};
  for_each_kind(128, [&](int32_t ratio, bool fp8) {
    if (on_cpu()) return check_compressed(GetParam(), {fp8 ? 64 : 8, ratio}, fp8, steps);
    for (const int32_t heads : {16, 64, 128}) {
      check_compressed(GetParam(), {heads, ratio, heads == 128 ? 1024 : 512}, fp8,
                       {steps[0], steps[1], {kPadding, kPadding}, {{5000, 1}, {0, 9}, {4090, 21}}});
    }
    check_compressed(GetParam(), {.ratio = ratio}, fp8,
                     {decodes(70, 3, 37), decodes(1, 40063), {{30000, 5}}});
  });
}

// A block takes 32 heads, or 64 where the GPU is full, and the last has fewer.
TEST_P(Cuda, CompressedAttentionWithManyHeadsAndRows) {
  Platform small = GetParam();
  small.multiprocessors = 16;
  for (const bool fp8 : {false, true}) {
    check_compressed(GetParam(), {.heads = 20, .ratio = 128}, fp8, {decodes(27, 2, 25)});
    check_compressed(GetParam(), {.heads = 40, .ratio = 4}, fp8, {decodes(13, 3, 101)});
    check_compressed(small, {.heads = 72, .ratio = 4}, fp8, {decodes(8, 3, 201), {{1300, 9}}});
  }
}

// When decoding, the indexer's kernel stores the attention's tokens.
TEST_P(Cuda, CompressedLayersOverChainsOfDrafts) {
  for (const bool fp8 : {false, true}) {
    const Work work = {{2, 6}, {2049, 6}, {2558, 5}, kPadding};
    CompressedCase layer(GetParam(), {.ratio = 4}, fp8, {room_for_chains(work, 6)});
    layer.add_indexer();
    layer.add_attention();
    layer.check(layer.bench.with_windows(make_chains(work, 6, 1, 256)));
  }
}

TEST_P(Cuda, CompressedAttentionPoolsBlocksOfUpTo256) {
  check_compressed(GetParam(), {.ratio = 256}, /*fp8=*/true, {decodes(3, 510, 1), {{250, 9}}});
  CompressedCase layer(GetParam(), {.ratio = 512, .page_size = 512}, /*fp8=*/true, {decodes(1)});
  layer.add_attention();
  EXPECT_TRUE(fails_with([&] { layer.bench.backend(); }, {"up to 256, not 512"}));
}

// There are more rows than one launch shares out, or than have room, and one has a long list.
TEST_P(Cuda, CompressedAttentionOverUnevenLists) {
  Work work = decodes(260, 0, 1);
  work[7] = {270'000, 1};
  check_compressed(GetParam(), {.heads = 2, .ratio = 128}, /*fp8=*/true, {work});
  Platform small = GetParam();
  small.multiprocessors = 2;
  check_compressed(small, {.ratio = 4}, /*fp8=*/true, {decodes(9, 3, 300), decodes(2, 2999, 1)});
}

TEST_P(LargeOps, CompressedAttentionOverChainsOfDrafts) {
  for_each_kind(128, [](int32_t ratio, bool fp8) {
    for (const int32_t stride : {2, 4, 8}) {
      if (on_cpu() && stride != 4) continue;
      const Work work = {{1, stride}, {126, stride}, {300, 1}, {510, stride - 1}, kPadding};
      CompressedCase layer(GetParam(), {.ratio = ratio}, fp8, {room_for_chains(work, stride)});
      layer.add_attention();
      layer.check(layer.bench.with_windows(make_chains(work, stride, 1, 256)));
    }
  });
}

// The first step keeps every new token, and is compared with the reference.
TEST_P(LargeOps, CompressedAttentionIsTheSameWithoutPagesForAChunksMiddle) {
  const std::vector<Work> steps = {on_cpu() ? Work{{9, 1}, {0, 40}, {17, 33}}
                                            : Work{{200, 1}, {0, 420}, {250, 391}}};
  for_each_kind(on_cpu() ? 6 : 128, [&](int32_t ratio, bool fp8) {
    const auto run = [&](bool skips_middles) {
      CompressedCase layer(GetParam(), on_cpu() ? odd_shape(ratio) : CompressedShape{8, ratio}, fp8,
                           steps, skips_middles);
      const BufferId out = layer.add_attention(skips_middles ? kScratch : kOutput).out;
      layer.check_all();
      return layer.bench.read(out, layer.bench.batches()[0].extents.tokens);
    };
    const Matrix whole = run(false);
    EXPECT_EQ(compare_values(run(true), whole, whole.rows(), {}), "")
        << "ratio " << ratio << (fp8 ? ", FP8" : "");
  });
}

// The reference cannot round a block's own vectors, which have no rows. So the blocks' cache has
// the activations' type.
TEST_P(LargeOps, CompressedWindowsAreStoredAloneAndReadByWholeBlocks) {
  const CompressedShape shape = on_cpu() ? odd_shape(0) : CompressedShape{64, 0};
  CompressedCase storing(GetParam(), shape, /*fp8=*/true, odd_steps(), /*skips_middles=*/true);
  storing.add_attention(kOutput, op::WindowUse::kStoreOnly);
  storing.check_all();

  const Platform platform = on_cpu() ? platforms_on(Device::kCpu).front() : GetParam();
  CompressedCase blocks(platform, shape, /*fp8=*/false,
                        {{{1, 5}, {6, 5}, {125, 5}, {300, 5}}, {{9, 1}, kPadding}});
  blocks.add_attention(kOutput, op::WindowUse::kBlock);
  for (Batch& batch : blocks.bench.batches()) std::ranges::fill(batch.cache_rows, -1);
  blocks.check_all();
}

void check_compressed_indexer(const Platform& platform, const CompressedShape& shape,
                              const std::vector<Work>& steps) {
  for (const bool fp8 : {false, true}) {
    CompressedCase layer(platform, shape, fp8, steps, /*skips_middles=*/true);
    layer.add_indexer();
    layer.check_all();
  }
}

TEST_P(Ops, CompressedIndexerOnBothSidesOfEveryBoundary) {
  if (on_cpu()) return check_compressed_indexer(GetParam(), odd_shape(4), odd_steps());
  check_compressed_indexer(GetParam(), {.ratio = 4},
                           {decodes(9),
                            decodes(9, 2045, 1),
                            decodes(33, 3, 131),
                            {kPadding},
                            {{0, 131}},
                            {{2000, 150}},
                            {{2559, 1}, {0, 1}, {2, 17}, {3001, 36}}});
  check_compressed_indexer(GetParam(), {.ratio = 4, .top_k = 1024},
                           {decodes(3, 4098, 1), decodes(1, 300003), {{70000, 9}}});
}

TEST_P(LargeOps, CompressedIndexerAtV4Size) {
  check_compressed_indexer(GetParam(), {.ratio = 4},
                           {{{2050, 1}, {2051, 1}, {9000, 1}, kPadding}, {{5, 1}, {2046, 13}}});
}

TEST_P(LargeOps, CompressedIndexerOverChainsOfDrafts) {
  for (const bool fp8 : {false, true}) {
    for (const int32_t stride : {2, 4, 6}) {
      const Work work = {{2, stride}, {2049, stride}, {2300, 1}, {2558, stride - 1}, kPadding};
      CompressedCase layer(GetParam(), {.ratio = 4}, fp8, {room_for_chains(work, stride)});
      layer.add_indexer();
      layer.check(layer.bench.with_windows(make_chains(work, stride, 1, 256)));
    }
  }
}

TEST_P(LargeOps, CompressedIndexerBreaksTiesByPositionAndSurvivesNan) {
  for (const bool fp8 : {false, true}) {
    CompressedCase layer(GetParam(), {.ratio = 4}, fp8, {decodes(4, 2400, 444)});
    const op::CompressedIndexer op = layer.add_indexer();
    layer.bench.repeat_cached(op.cache, 7);
    layer.bench[op.q][1][3] = NAN;
    layer.bench[op.keys.in][2][op.weights_column] = INFINITY;
    layer.check_all();
  }
}

TEST_P(LargeOps, CompressedLayersInAGraph) {
  for_each_kind(128, [](int32_t ratio, bool fp8) {
    CompressedCase layer(
        GetParam(), {.ratio = ratio}, fp8,
        {{kPadding, kPadding, kPadding}, decodes(3, 3, 124), {{2559, 1}, {64, 1}, kPadding}});
    if (ratio == kOverlappingRatio) layer.add_indexer();
    layer.add_attention();
    layer.check_all(/*replay=*/true);
  });
}

}  // namespace
}  // namespace lockstep::test
