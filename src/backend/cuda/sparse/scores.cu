#include "backend/cuda/attention/plane.cuh"
#include "backend/cuda/attention/products.cuh"
#include "backend/cuda/attention/share.cuh"
#include "backend/cuda/attention/work.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/prefetch.cuh"
#include "backend/cuda/sparse/stages.h"

// The indexer's scores: for each token and position, the sum over heads of weight * relu(query .
// key).
//   Tiles: the queries of one decoding token, of up to four of a chain of drafts, or of up to eight
//          of a prompt, stay in shared memory.
//          A warpgroup takes 64 keys at a time, or 128 in FP8, where two consecutive keys travel as
//          one row of bfloat16.
//   Warps: each warpgroup holds its keys in registers and multiplies them by one token's heads
//          after another, so a key's sum over the heads stays within four lanes. Warpgroups do not
//          wait for each other: while one adds up, the others keep the tensor cores busy.
//   Bound: reading the keys when decoding, and the tensor cores for prompts.
namespace lockstep::cuda {
namespace {

// Bound by memory: every key is read for one token.
struct DecodeTiling {
  static constexpr int kTokens = 1;
  static constexpr int kWarpgroups = 2;
  static constexpr int kBlocksPerMultiprocessor = 2;
};

// A chain of drafts reads its keys once for so many tokens.
struct ChainTiling : DecodeTiling {
  static constexpr int kTokens = 4;
};

// Bound by arithmetic. It takes as many tokens as the shared memory holds.
template <int kGroup>
struct PromptTiling {
  static constexpr int kTokens = kGroup;
  static constexpr int kWarpgroups = 4;
  static constexpr int kBlocksPerMultiprocessor = 1;
};

struct ScoreParams {
  const bf16* queries;
  const float* head_weights;
  int weights_stride;
  Plane cache;
  int heads;
  int top_k;
  float scale;
  ScoredRun run;
  DeviceBatch batch;
  int chain_tokens;  // In a group, with ChainTiling.
};

template <class S, class Key>
class Scorer {
 public:
  static constexpr int kThreads = S::kWarpgroups * kWarpgroupSize;

  static constexpr int kRowKeys = std::is_same_v<Key, fp8> ? 2 : 1;
  static constexpr int kQueryCols = kIndexDim / kRowKeys;  // Of 16 bits.

  using Queries = Panels<kMostIndexHeads>;
  struct Shared {
    char queries[S::kTokens][Queries::bytes(kQueryCols)];
    char keys[kThreads / kWarpSize][OperandFeed::kBytes];
    float4 head_weights[S::kTokens][kMostIndexHeads / 4];  // See place_of().
  };

  __device__ Scorer(const ScoreParams& scoring, Shared& shared)
      : scoring_(scoring), shared_(shared), feed_(shared_address(shared.keys)) {}

  __device__ int groups() const { return (scoring_.run.rows + group_size() - 1) / group_size(); }

  __device__ int tiles(int group) const {
    const int keys = visible(group);
    return keys > scoring_.top_k ? (keys + kTileKeys - 1) / kTileKeys : 0;
  }

  // Asks L2 for the keys of a share's first tiles. Being only a hint, it may precede enter_op().
  __device__ void prefetch_keys(TileShare share) const {
    constexpr int kMostTiles = 4;
    if (lane() >= min(share.left, kMostTiles)) return;
    for (share.tile += lane(); share.tile >= tiles(share.row); ++share.row)
      share.tile -= tiles(share.row);
    const int key = share.tile * kTileKeys + threadIdx.x / kWarpSize * kWarpKeys;
    if (key >= visible(share.row)) return;
    const int64_t row = int64_t{pages_of(share.row)[key / kPageSize]} * kPageSize + key % kPageSize;
    prefetch(scoring_.cache.at<Key>(row), kWarpKeys * kIndexDim * sizeof(Key));
    if (kRowKeys > 1) prefetch(scoring_.cache.scale_at(row), kWarpKeys * sizeof(float));
  }

  __device__ void score(int group, int first_tile, int tile_count) {
    const ScoredRun& run = scoring_.run;
    const int32_t* pages = pages_of(group);
    const int end = visible(group);
    const auto page_of = [&](int key) { return key < end ? pages[key / kPageSize] : 0; };
    float next_scale = 1;
    const auto request = [&](int key, int64_t page) {
      const Key* first = scoring_.cache.at<Key>(page * kPageSize + key % kPageSize);
      feed_.request(reinterpret_cast<const bf16*>(first), kIndexDim,
                    (end - key + kRowKeys - 1) / kRowKeys);
      if constexpr (kRowKeys > 1) {
        next_scale = scoring_.cache.scales[page * kPageSize + key % kPageSize + own_fp8_key()];
      }
    };

    int key = first_tile * kTileKeys + threadIdx.x / kWarpSize * kWarpKeys;
    request(key, page_of(key));
    int next_page = page_of(key + kTileKeys);
    load_queries(group);
    uint32_t* scores = run.scores + int64_t{group} * group_size() * run.stride();
    for (int left = tile_count; left > 0; --left, key += kTileKeys) {
      OperandFeed::Operands keys;
      feed_.take(keys);
      const float key_scale = next_scale;
      if (left > 1) request(key + kTileKeys, next_page);
      next_page = page_of(key + 2 * kTileKeys);
      if (key - key % kWarpgroupKeys >= end) continue;
#pragma unroll 1
      for (int token = 0; token < tokens(group); ++token) {
        uint32_t* own = scores + token * run.stride();
        const uint32_t score = score_token(keys, key_scale, token, own + key);
        if (searches_spans(end, scoring_.top_k))
          store_best(score, own + run.positions + key / kSpanPositions);
      }
    }
  }

 private:
  static constexpr bool kChains = std::is_same_v<S, ChainTiling>;
  static constexpr int kWarpKeys = 16 * kRowKeys;
  static constexpr int kWarpgroupKeys = kWarpgroupSize / kWarpSize * kWarpKeys;
  static constexpr int kTileKeys = S::kWarpgroups * kWarpgroupKeys;
  static_assert(kIndexDim == OperandFeed::kCols && kScoreAlignment % kTileKeys == 0);

  __device__ int group_size() const { return kChains ? scoring_.chain_tokens : S::kTokens; }
  __device__ int first_token(int group) const {
    return scoring_.run.first_row + group * group_size();
  }
  __device__ int tokens(int group) const {
    return S::kTokens == 1 ? 1 : min(group_size(), scoring_.run.rows - group * group_size());
  }
  // To the group's last token that is no padding. The others get scores that nobody reads.
  __device__ int visible(int group) const {
    int last = first_token(group) + tokens(group) - 1;
    while (kChains && last > first_token(group) && scoring_.batch.cache_rows[last] < 0) --last;
    return visible_positions(scoring_.batch, last, scoring_.run.shift);
  }
  __device__ const int32_t* pages_of(int group) const {
    const int sequence = S::kTokens == 1 || kChains ? first_token(group) : scoring_.run.sequence;
    return scoring_.batch.pages + scoring_.batch.sequences[sequence].first_page;
  }
  __device__ Queries queries(int token) const { return {shared_address(shared_.queries[token])}; }

  // Of every 16 heads, the four whose products one lane holds lie together.
  static __device__ int place_of(int head) {
    return head / 16 * 16 + head % 8 / 2 * 4 + head % 16 / 8 * 2 + head % 2;
  }

  __device__ float weight_of(int64_t token, int head) const {
    const float weight =
        scoring_.scale * scoring_.head_weights[token * scoring_.weights_stride + head];
    if constexpr (kRowKeys == 1) return weight;
    return weight * scoring_.run.rounded.scales[token * scoring_.heads + head];
  }

  __device__ void load_queries(int group) {
    const int heads = scoring_.heads;
    const int64_t first = int64_t{first_token(group)} * heads;
    __syncthreads();
    const bf16* all = kRowKeys == 1 ? scoring_.queries
                                    : reinterpret_cast<const bf16*>(scoring_.run.rounded.values);
    for (int token = 0; token < tokens(group); ++token) {
      queries(token).template fill<kQueryCols, kThreads>(all + (first + token * heads) * kQueryCols,
                                                         kQueryCols, heads);
    }
    commit_copies();
    static_assert(kThreads >= S::kTokens * kMostIndexHeads);
    const int token = threadIdx.x / kMostIndexHeads;
    const int head = threadIdx.x % kMostIndexHeads;
    if (token < tokens(group)) {
      reinterpret_cast<float*>(shared_.head_weights[token])[place_of(head)] =
          head < heads ? weight_of(first_token(group) + token, head) : 0;
    }
    publish_tiles();
  }

  // Adds one term of the lane `span` away. The lower of the two adds up `low`, the other `high`.
  static __device__ float trade(float low, float high, int span) {
    const bool lower = (threadIdx.x & span) == 0;
    return (lower ? low : high) + __shfl_xor_sync(kWholeWarp, lower ? high : low, span);
  }

  // Waits for the products, and adds up half of the heads: in lane 4r + i, for row r + 8 * (i % 2).
  __device__ float weigh_heads(int token) {
    finish_products<0>(products_);
    float sums[4] = {};
#pragma unroll
    for (int block = 0; block < kMostIndexHeads / 8; block += 2) {
      const float4 four = shared_.head_weights[token][2 * block + threadIdx.x % 4];
      const float weights[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i % 4] += weights[i / 4][i % 2] * fmaxf(products_[block + i / 4][i % 4], 0);
      }
    }
    return trade(sums[0] + sums[1], sums[2] + sums[3], 1);
  }

  static __device__ int own_row() { return lane() / 4 + lane() % 2 * 8; }
  // The one of the warp's 32 keys whose score this lane finishes.
  static __device__ int own_fp8_key() { return 2 * own_row() + lane() % 4 / 2; }

  // A key's scale is positive, so it may be applied after the ReLU. Returns the lane's score.
  __device__ uint32_t score_token(const OperandFeed::Operands& keys, float key_scale, int token,
                                  uint32_t* scores) {
    if constexpr (kRowKeys == 1) {
      start_transposed_product(products_, keys, queries(token));
      const float half = weigh_heads(token);
      const uint32_t score = ordinal_of(half + __shfl_xor_sync(kWholeWarp, half, 2));
      if (lane() % 4 < 2) scores[own_row()] = score;
      return score;
    } else {
      start_fp8_product(products_, keys, queries(token));
      const float even = weigh_heads(token);
      start_fp8_product(products_, keys + 4, queries(token));
      return scores[own_fp8_key()] = ordinal_of(key_scale * trade(even, weigh_heads(token), 2));
    }
  }

  // In FP8, the even lanes have the warp's first span and the odd ones its second.
  static __device__ void store_best(uint32_t own, uint32_t* spans) {
    static_assert(kWarpKeys == kRowKeys * kSpanPositions);
#pragma unroll
    for (int span = 0; span < kRowKeys; ++span) {
      const uint32_t best = __reduce_max_sync(kWholeWarp, lane() % kRowKeys == span ? own : 0);
      if (lane() == 0) spans[span] = best;
    }
  }

  const ScoreParams& scoring_;
  Shared& shared_;
  OperandFeed feed_;
  float products_[kMostIndexHeads / 8][4] = {};
};

template <class S, class Key>
__global__ __launch_bounds__(
    Scorer<S, Key>::kThreads,
    S::kBlocksPerMultiprocessor) void score_kernel(const __grid_constant__ ScoreParams scoring,
                                                   Stamp stamp) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  let_next_kernel_start();
  Scorer<S, Key> scorer(scoring, *reinterpret_cast<typename Scorer<S, Key>::Shared*>(memory));
  TileShare share(scorer.groups(), [&](int group) { return scorer.tiles(group); });
  if (share.left <= 0 && blockIdx.y > 0) return;
  if (scoring.run.sequence == ScoredRun::kDecoding) scorer.prefetch_keys(share);
  enter_op(stamp);
  for (; share.left > 0; ++share.row, share.tile = 0) {
    const int tiles = min(share.left, scorer.tiles(share.row) - share.tile);
    if (tiles > 0) scorer.score(share.row, share.tile, tiles);
    share.left -= tiles;
  }
}

template <class S, class Key>
void score(const Context& context, const ScoreParams& scoring) {
  launch(context, score_kernel<S, Key>,
         {dim3(1, context.multiprocessors * S::kBlocksPerMultiprocessor),
          dim3(Scorer<S, Key>::kThreads), sizeof(typename Scorer<S, Key>::Shared)},
         scoring, context.stamp);
}

// The largest group that lies within one chain, wherever it begins in the run.
int chain_tokens(const Context& context, const ScoredRun& run) {
  if (run.sequence != ScoredRun::kDecoding || context.generation < kHopper) return 1;
  int tokens = ChainTiling::kTokens;
  while (context.batch.chain_stride % tokens != 0 || run.first_row % tokens != 0) --tokens;
  return tokens;
}

}  // namespace

void score_positions(const Context& context, const Search& search, const ScoredRun& run) {
  const ScoreParams scoring{.queries = context.data<bf16>(search.q),
                            .head_weights = search.head_weights,
                            .weights_stride = search.weights_stride,
                            .cache = Plane::of(context, search.cache),
                            .heads = search.heads,
                            .top_k = context.cols(search.selection),
                            .scale = search.scale,
                            .run = run,
                            .batch = context.device_batch,
                            .chain_tokens = chain_tokens(context, run)};
  if (scoring.chain_tokens > 1) {
    return (scoring.cache.is_fp8() ? score<ChainTiling, fp8> : score<ChainTiling, bf16>)(context,
                                                                                         scoring);
  }
  const bool decoding = run.sequence == ScoredRun::kDecoding;
  if (scoring.cache.is_fp8()) {
    return (decoding ? score<DecodeTiling, fp8> : score<PromptTiling<8>, fp8>)(context, scoring);
  }
  if (decoding) return score<DecodeTiling, bf16>(context, scoring);
  const bool roomy = context.generation >= kHopper;
  (roomy ? score<PromptTiling<8>, bf16> : score<PromptTiling<6>, bf16>)(context, scoring);
}

}  // namespace lockstep::cuda
