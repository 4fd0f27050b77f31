#pragma once

#include <cstdint>

#include "base/ids.h"

// The ops that write and read the cache. ops.h explains the notation.
namespace lockstep::op {

// Pair i turns by float(position) * frequencies[i]; cosine and sine are multiplied by `scale`.
struct Rope {
  BufferId frequencies;  // float32 [1, rotated dimensions / 2]
  float scale = 1;
  bool adjacent_pairs = false;  // Pair i is (2i, 2i + 1); otherwise (i, i + dimensions / 2).
};

// Causal grouped-query attention. It normalises each head of q and k if there are weights for
// it, rotates both, stores k and v in the cache, and attends over the cache.
struct GqaAttention {
  BufferId qkv;     // act [tokens, (heads + 2 * kv_heads) * head_dim]; may be overwritten.
  BufferId q_norm;  // Optional; float32 [1, head_dim]
  BufferId k_norm;  // Present with q_norm.
  BufferId cache;   // Plane of 2 * kv_heads * head_dim: every head's key, then every head's value.
  BufferId out;     // act [tokens, heads * head_dim]
  Rope rope;
  int32_t heads = 0;  // A multiple of kv_heads; head h reads h / (heads / kv_heads).
  int32_t kv_heads = 0;
  int32_t head_dim = 0;
  float softmax_scale = 0;
  float epsilon = 0;
};

// Causal multi-head latent attention. It caches each token's normalised latent followed by its
// rotated key, rotates the last rope_dim of each query, and attends over the cache. Whether kv_up
// is absorbed into queries and outputs, or expands the cache, is the backend's choice.
struct MlaAttention {
  BufferId q;        // act [tokens, ...]: heads * (nope_dim + rope_dim) from column 0.
  BufferId kv;       // act [tokens, ...]: latent_dim + rope_dim from kv_column. May be `q`.
  BufferId kv_norm;  // float32 [1, latent_dim]
  BufferId kv_up;    // [heads * (nope_dim + value_dim), latent_dim]: per head, key then value rows.
  BufferId cache;    // Plane of latent_dim + rope_dim, or of latent_dim alone in FP8.
  BufferId out;      // act [tokens, heads * value_dim]. `q` and `kv` may be overwritten.
  Rope rope;
  int32_t kv_column = 0;
  int32_t heads = 0;
  int32_t nope_dim = 0;
  int32_t rope_dim = 0;
  int32_t value_dim = 0;
  int32_t latent_dim = 0;
  float softmax_scale = 0;
  float epsilon = 0;
  BufferId selection;   // Optional; from Indexer. Each token attends to those positions alone.
  BufferId rope_cache;  // Present with an FP8 cache: a bfloat16 plane of rope_dim.
};

// Chooses the positions that each token attends to. It caches each token's key, after a layer norm
// and rotation, and rotates each query; both turn their first 2 * cols(frequencies) dimensions.
// A visible position scores the sum over heads of scale * head_weights[h] * relu(q[h] . key). The
// best are chosen, the earlier on a tie; they are distinct and visible even if the scores are NaN.
// With an FP8 cache, keys and queries also pass through the orthonormal Hadamard transform, in
// blocks of the largest power of two that divides head_dim. It keeps their products, and spreads
// an outlier over all dimensions before they are rounded. CUDA then rounds the queries to FP8 too.
struct Indexer {
  BufferId q;             // act [tokens, heads * head_dim]; may be overwritten.
  BufferId k;             // act [tokens, ...]: head_dim from k_column; may be overwritten.
  BufferId head_weights;  // float32 [tokens, heads]
  BufferId k_norm;        // float32 [1, head_dim]
  BufferId k_bias;        // float32 [1, head_dim]
  BufferId cache;         // Plane of head_dim.
  BufferId selection;     // int32 [tokens, top_k]: positions, ascending, then -1 if too few exist.
  Rope rope;
  int32_t k_column = 0;
  int32_t heads = 0;
  int32_t head_dim = 0;
  float scale = 0;
  float epsilon = 0;
};

// Cached vectors whose last dimensions are rotated.
struct VectorCache {
  BufferId values;   // Plane of whole vectors, or in FP8 of the part that is not rotated.
  BufferId rotated;  // Present with that FP8 plane: a bfloat16 plane of the rest.
};

// Pools each block of r = rows(bias) tokens into an entry of d = cols(norm) values, in float32.
// Position t has values v and gates g, to which bias[t % r] is added. Entry j is the mean of its
// slots' v under the softmax of their g, channel by channel; it is then normalised, and its last
// dimensions are rotated as at position j * r. Its slots are the tokens of block j, unless v and g
// are 2 * d wide. Then they are the second halves of those, and the first halves of block j - 1.
// The token that ends a block stores its entry, and a token at t sees (t + 1) / r entries.
struct Compressor {
  BufferId in;       // float32 [tokens, ...]: v, then g, from `column` on.
  BufferId bias;     // float32 [r, d or 2 * d]
  BufferId norm;     // float32 [1, d]
  BufferId pending;  // float32 plane of v and g as they are in `in`, in a window group.
  int32_t column = 0;
};

// Chooses the compressed entries that each token attends to. It caches a key for each block, and
// rotates the last dimensions of each query. Scores, ties and the FP8 cache are as in Indexer.
struct CompressedIndexer {
  BufferId q;  // act [tokens, heads * head_dim]; may be overwritten.
  Compressor keys;
  BufferId cache;      // Plane of head_dim, with a row for each block.
  BufferId selection;  // int32 [tokens, top_k]: entries, ascending, then -1 if too few exist.
  Rope rope;
  int32_t weights_column = 0;  // Where the heads' weights begin in keys.in.
  int32_t heads = 0;
  int32_t head_dim = 0;
  float scale = 0;
  float epsilon = 0;
};

// The last two are for a window alone, in a layer that drafts from another's states.
enum class WindowUse : uint8_t {
  kCausal,
  kStoreOnly,  // It caches the vectors, and has no heads, `q`, `sinks`, `out` or `window`.
  // It caches nothing. A token attends to all of its sequence's own, and `window` positions before.
  kBlock,
};

// Attention over a sliding window and compressed entries, where one vector is both key and value
// for all heads. Each query is normalised without a weight, and each token's vector with kv_norm;
// the last dimensions of both are rotated. A token attends to the last `window` positions, its own
// included, and to the entries that it sees or has selected, in one softmax whose denominator also
// has exp(sinks[head]). The result's last dimensions are rotated back. Every vector is rounded as
// the cache holds it, whether or not it is kept there.
struct CompressedAttention {
  BufferId q;             // act [tokens, heads * head_dim]; may be overwritten.
  BufferId kv;            // act [tokens, ...]: head_dim from kv_column.
  BufferId kv_norm;       // float32 [1, head_dim]
  BufferId sinks;         // float32 [1, heads]
  VectorCache recent;     // In a window group. In FP8, a scale covers 64 values.
  Compressor compressor;  // Optional, with `entries`.
  VectorCache entries;    // With a row for each block.
  BufferId selection;     // Optional; from CompressedIndexer.
  BufferId out;           // act [tokens, heads * head_dim]
  Rope rope;
  int32_t kv_column = 0;
  int32_t heads = 0;
  int32_t head_dim = 0;
  int32_t window = 0;
  float softmax_scale = 0;
  float epsilon = 0;
  WindowUse use = WindowUse::kCausal;
};

}  // namespace lockstep::op
