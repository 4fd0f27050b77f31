#pragma once

#include <cmath>

#include "backend/bench.h"

// Attention ops with weights and a cache of their own, for a caller to connect.
namespace lockstep::test {

// Scores get a deviation of about 2, so that a few keys matter and a lost one shows. That doubles
// the rounding of queries and keys (3 x 4); weights, values and absorbed outputs add the rest.
inline constexpr int kAttentionRoundings = 16;

struct GqaShape {
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 0;
  bool norms = false;
  bool adjacent_pairs = false;

  int64_t in_cols() const { return (heads + 2 * kv_heads) * head_dim; }
  int64_t out_cols() const { return heads * head_dim; }
};

inline op::GqaAttention attention(Bench& bench, const GqaShape& shape, BufferId in, BufferId out) {
  return {.qkv = in,
          .q_norm = shape.norms ? bench.vector(shape.head_dim) : BufferId{},
          .k_norm = shape.norms ? bench.vector(shape.head_dim) : BufferId{},
          .cache = bench.plane(2 * shape.kv_heads * shape.head_dim, 2, shape.head_dim),
          .out = out,
          .rope = bench.rope(shape.head_dim, 1.1F, shape.adjacent_pairs),
          .heads = shape.heads,
          .kv_heads = shape.kv_heads,
          .head_dim = shape.head_dim,
          .softmax_scale = 1.6F / std::sqrt(static_cast<float>(shape.head_dim)),
          .epsilon = 0.1F};
}

struct MlaShape {
  int32_t heads = 0;
  bool adjacent_pairs = true;
  int32_t latent_dim = 512;
  int32_t rope_dim = 64;
  int32_t nope_dim = 128;
  int32_t value_dim = 128;

  int32_t q_cols() const { return heads * (nope_dim + rope_dim); }
  int64_t in_cols() const { return q_cols() + latent_dim + rope_dim; }
  int64_t out_cols() const { return heads * value_dim; }
};

// `in` holds the queries, then the latent and the key.
inline op::MlaAttention attention(Bench& bench, const MlaShape& shape, BufferId in, BufferId out) {
  const bool apart = bench.caches_fp8();
  return {.q = in,
          .kv = in,
          .kv_norm = bench.vector(shape.latent_dim),
          .kv_up = bench.matrix(shape.heads * (shape.nope_dim + shape.value_dim), shape.latent_dim),
          .cache = bench.plane(shape.latent_dim + (apart ? 0 : shape.rope_dim), 2),
          .out = out,
          .rope = bench.rope(shape.rope_dim, 1.1F, shape.adjacent_pairs),
          .kv_column = shape.q_cols(),
          .heads = shape.heads,
          .nope_dim = shape.nope_dim,
          .rope_dim = shape.rope_dim,
          .value_dim = shape.value_dim,
          .latent_dim = shape.latent_dim,
          .softmax_scale = 1.8F / std::sqrt(static_cast<float>(shape.nope_dim + shape.rope_dim)),
          .epsilon = 0.1F,
          .rope_cache = apart ? bench.plane(shape.rope_dim, 2, 0, DType::kBF16) : BufferId{}};
}

}  // namespace lockstep::test
