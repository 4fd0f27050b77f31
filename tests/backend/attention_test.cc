#include <fmt/core.h>

#include "backend/attention_cases.h"

namespace lockstep::test {
namespace {

// Contexts end on, just before and just after the edges of pages and tiles.
std::vector<Work> decode_steps() {
  return {decodes(1),
          decodes(1, 200),
          {{62, 1}, {63, 1}, {64, 1}, {15, 1}, {16, 1}, {128, 1}, kPadding, kPadding},
          decodes(17, 1, 5),
          {kPadding, kPadding}};
}

std::vector<Work> prompt_steps() {
  return {{{0, 2}}, {{0, 131}}, {{70, 1}, {0, 1}, {0, 17}, {61, 66}, {128, 3}}, {{300, 20}}};
}

std::vector<Work> long_steps() {
  return {decodes(1, 4500), {{3, 1}, {2047, 1}, {1024, 1}, {1400, 9}}};
}

std::vector<Work> crowded_steps() {
  return {decodes(150, 2), {{0, 300}, {30, 270}}};
}

void check_attention(const Platform& platform, const GqaShape& shape,
                     const std::vector<Work>& steps) {
  Bench bench(platform,
              fmt::format("{} heads on {} of {}{}", shape.heads, shape.kv_heads, shape.head_dim,
                          shape.norms ? " with norms" : ""),
              steps);
  const BufferId in = bench.input(shape.in_cols());
  bench.add("gqa",
            attention(bench, shape, in, bench.output(shape.out_cols(), kAttentionRoundings)));
  bench.check_all();
}

// With `low_rank_query`, the latent lies in a buffer of its own, behind other columns.
void check_attention(const Platform& platform, const MlaShape& shape,
                     const std::vector<Work>& steps, bool low_rank_query = false) {
  Bench bench(platform, fmt::format("{} heads on a latent of {}", shape.heads, shape.latent_dim),
              steps);
  const BufferId in = bench.input(low_rank_query ? shape.q_cols() : shape.in_cols());
  op::MlaAttention op =
      attention(bench, shape, in, bench.output(shape.out_cols(), kAttentionRoundings));
  if (low_rank_query) {
    op.kv_column = 96;
    op.kv = bench.input(op.kv_column + shape.latent_dim + shape.rope_dim);
  }
  bench.add("mla", op);
  bench.check_all();
}

void check_gqa_shapes(const Platform& platform, const std::vector<Work>& steps) {
  check_attention(platform, GqaShape{9, 3, 64}, steps);
  check_attention(platform, GqaShape{2, 2, 128, /*norms=*/true}, steps);
  check_attention(platform, GqaShape{8, 1, 128}, steps);
  check_attention(platform, GqaShape{20, 1, 64, /*norms=*/true, /*adjacent_pairs=*/true}, steps);
  if (platform.device == Device::kCpu)
    check_attention(platform, GqaShape{6, 2, 10, /*norms=*/true}, steps);
}

void check_mla_shapes(const Platform& platform, const std::vector<Work>& steps) {
  check_attention(platform, MlaShape{1}, steps);
  check_attention(platform, MlaShape{3, /*adjacent_pairs=*/false}, steps, /*low_rank_query=*/true);
  check_attention(platform, MlaShape{8}, steps);
  if (platform.device == Device::kCpu)
    check_attention(platform, MlaShape{5, true, 21, 6, 11, 7}, steps);
}

TEST_P(Ops, GqaDecode) {
  check_gqa_shapes(GetParam(), decode_steps());
}

TEST_P(Ops, GqaPrompts) {
  check_gqa_shapes(GetParam(), prompt_steps());
}

TEST_P(Ops, GqaLongAndCrowded) {
  check_attention(GetParam(), GqaShape{4, 2, 64}, long_steps());
  check_attention(GetParam(), GqaShape{3, 1, 128}, crowded_steps());
}

TEST_P(Ops, MlaDecode) {
  check_mla_shapes(GetParam(), decode_steps());
  check_attention(GetParam(), MlaShape{16}, decode_steps());
}

TEST_P(Ops, MlaPrompts) {
  check_mla_shapes(GetParam(), prompt_steps());
  check_attention(GetParam(), MlaShape{16}, {{{9, 1}, {40, 35}}});
}

TEST_P(Ops, MlaWith128Heads) {
  check_attention(GetParam(), MlaShape{128}, {{{130, 1}, {5, 1}, kPadding}, {{7, 1}, {62, 5}}},
                  /*low_rank_query=*/true);
}

TEST_P(Ops, MlaLongAndCrowded) {
  check_attention(GetParam(), MlaShape{3}, long_steps());
  check_attention(GetParam(), MlaShape{1}, crowded_steps());
}

}  // namespace
}  // namespace lockstep::test
