#include "backend/cuda/attention/products.cuh"
#include "backend/cuda/attention/share.cuh"
#include "backend/cuda/attention/work.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/sparse/stages.h"

// A block keeps the queries of a group of tokens in shared memory. Each of its warpgroups takes a
// page of keys into registers and multiplies it by one token's heads after another, so a key's sum
// over the heads stays within four lanes. Warpgroups do not wait for each other: while one adds up,
// the others keep the tensor cores busy.
namespace lockstep::cuda {
namespace {

// Bound by memory: every key is read for one token.
struct Decoding {
  static constexpr int kTokens = 1;
  static constexpr int kWarpgroups = 1;
  static constexpr int kBlocksPerMultiprocessor = 5;
};

// Bound by arithmetic. It takes as many tokens as the shared memory holds.
template <int kGroup>
struct Prompting {
  static constexpr int kTokens = kGroup;
  static constexpr int kWarpgroups = 4;
  static constexpr int kBlocksPerMultiprocessor = 1;
};

struct Scoring {
  const bf16* queries;
  const float* head_weights;
  const bf16* cache;
  int heads;
  int top_k;
  float scale;
  ScoredRun run;
  DeviceBatch batch;
};

template <class S>
class Scorer {
 public:
  static constexpr int kThreads = S::kWarpgroups * kWarpgroupSize;

  using Queries = Panels<kMostIndexHeads>;
  struct Shared {
    char queries[S::kTokens][Queries::bytes(kIndexDim)];
    char keys[kThreads / kWarpSize][OperandFeed::kBytes];
    float2 head_weights[S::kTokens][kMostIndexHeads / 2];
  };

  __device__ Scorer(const Scoring& scoring, Shared& shared)
      : scoring_(scoring), shared_(shared), feed_(shared_address(shared.keys)) {}

  __device__ int groups() const { return (scoring_.run.rows + S::kTokens - 1) / S::kTokens; }

  __device__ int tiles(int group) const {
    const int keys = visible(group);
    return keys > scoring_.top_k ? (keys + kTileKeys - 1) / kTileKeys : 0;
  }

  __device__ void score(int group, int first_tile, int tile_count) {
    const ScoredRun& run = scoring_.run;
    const int sequence = S::kTokens == 1 ? first_token(group) : run.sequence;
    const int32_t* pages = scoring_.batch.pages + scoring_.batch.sequences[sequence].first_page;
    const int end = visible(group);
    const auto page_of = [&](int key) { return key < end ? pages[key / kPageSize] : 0; };
    const auto request = [&](int key, int64_t page) {
      feed_.request(scoring_.cache + (page * kPageSize + key % kPageSize) * kIndexDim, kIndexDim,
                    end - key);
    };

    int key = first_tile * kTileKeys + threadIdx.x / kWarpSize * 16;
    request(key, page_of(key));
    int next_page = page_of(key + kTileKeys);
    load_queries(group);
    float* scores = run.scores + int64_t{group} * S::kTokens * run.stride;
    for (int left = tile_count; left > 0; --left, key += kTileKeys) {
      OperandFeed::Operands keys;
      feed_.take(keys);
      if (left > 1) request(key + kTileKeys, next_page);
      next_page = page_of(key + 2 * kTileKeys);
#pragma unroll 1
      for (int token = 0; token < tokens(group); ++token) {
        score_token(keys, token, scores + token * run.stride + key);
      }
    }
  }

 private:
  static constexpr int kTileKeys = S::kWarpgroups * kPageSize;
  static_assert(kIndexDim == OperandFeed::kCols && kScoreAlignment % kTileKeys == 0);

  __device__ int first_token(int group) const {
    return scoring_.run.first_row + group * S::kTokens;
  }
  __device__ int tokens(int group) const {
    return S::kTokens == 1 ? 1 : min(S::kTokens, scoring_.run.rows - group * S::kTokens);
  }
  // To the group's last token. The others get scores that nobody reads.
  __device__ int visible(int group) const {
    return visible_positions(scoring_.batch, first_token(group) + tokens(group) - 1);
  }
  __device__ Queries queries(int token) const { return {shared_address(shared_.queries[token])}; }

  __device__ void load_queries(int group) {
    const int heads = scoring_.heads;
    const int64_t first = int64_t{first_token(group)} * heads;
    __syncthreads();
    for (int token = 0; token < tokens(group); ++token) {
      queries(token).template fill<kIndexDim, kThreads>(
          scoring_.queries + (first + token * heads) * kIndexDim, kIndexDim, heads);
    }
    commit_copies();
    static_assert(kThreads >= S::kTokens * kMostIndexHeads);
    const int token = threadIdx.x / kMostIndexHeads;
    const int head = threadIdx.x % kMostIndexHeads;
    if (token < tokens(group)) {
      reinterpret_cast<float*>(shared_.head_weights[token])[head] =
          head < heads ? scoring_.head_weights[first + token * heads + head] : 0;
    }
    publish_tiles();
  }

  __device__ void score_token(const OperandFeed::Operands& keys, int token, float* scores) {
    const int lane = threadIdx.x % kWarpSize;
    start_transposed_product(products_, keys, queries(token));
    finish_products<0>(products_);
    float sums[4] = {};
#pragma unroll
    for (int block = 0; block < kMostIndexHeads / 8; ++block) {
      const float2 weights = shared_.head_weights[token][4 * block + lane % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] += (i % 2 == 0 ? weights.x : weights.y) * fmaxf(products_[block][i], 0);
      }
    }
    const float upper = warp_sum<4>(sums[0] + sums[1]);
    const float lower = warp_sum<4>(sums[2] + sums[3]);
    if (lane % 4 < 2)
      scores[lane / 4 + lane % 4 * 8] = scoring_.scale * (lane % 4 == 0 ? upper : lower);
  }

  const Scoring& scoring_;
  Shared& shared_;
  OperandFeed feed_;
  float products_[kMostIndexHeads / 8][4] = {};
};

template <class S>
__global__ __launch_bounds__(Scorer<S>::kThreads, S::kBlocksPerMultiprocessor) void score_kernel(
    const __grid_constant__ Scoring scoring, Stamp stamp) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  let_next_kernel_start();
  Scorer<S> scorer(scoring, *reinterpret_cast<typename Scorer<S>::Shared*>(memory));
  Share share(scorer.groups(), [&](int group) { return scorer.tiles(group); });
  if (share.left <= 0 && blockIdx.y > 0) return;
  enter_op(stamp);
  for (; share.left > 0; ++share.row, share.tile = 0) {
    const int tiles = min(share.left, scorer.tiles(share.row) - share.tile);
    if (tiles > 0) scorer.score(share.row, share.tile, tiles);
    share.left -= tiles;
  }
}

template <class S>
void score(const Context& context, const Scoring& scoring) {
  launch(context, score_kernel<S>,
         {dim3(1, context.multiprocessors * S::kBlocksPerMultiprocessor), dim3(Scorer<S>::kThreads),
          sizeof(typename Scorer<S>::Shared)},
         scoring, context.stamp);
}

}  // namespace

void score_positions(const Context& context, const op::Indexer& op, const ScoredRun& run) {
  const Scoring scoring{.queries = context.data<bf16>(op.q),
                        .head_weights = context.data<float>(op.head_weights),
                        .cache = context.data<bf16>(op.cache),
                        .heads = op.heads,
                        .top_k = context.cols(op.selection),
                        .scale = op.scale,
                        .run = run,
                        .batch = context.device_batch};
  if (run.sequence == ScoredRun::kDecoding) return score<Decoding>(context, scoring);
  (context.generation >= kHopper ? score<Prompting<8>> : score<Prompting<6>>)(context, scoring);
}

}  // namespace lockstep::cuda
