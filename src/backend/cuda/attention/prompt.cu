#include <algorithm>

#include "backend/cuda/attention/query_tile.cuh"
#include "base/range.h"

// Causal attention for prompt chunks, as in FlashAttention, over a GQA cache, or off Hopper over
// expanded MLA keys.
//   Tiles: 128 queries of one head by 128 keys. Keys and values have two stages each.
//   Warps: eight, which all copy, with 16 queries each in registers. On Hopper, one tile's softmax
//          runs while wgmma adds up the values of the tile before.
//   Bound: the tensor cores, and the softmax's exponentials.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = kPromptWarps * kWarpSize;
constexpr int kKeys = kPromptKeys;

using KeyTile = Panels<kKeys>;

constexpr int shared_bytes(int key_dim, int value_dim) {
  return 2 * KeyTile::bytes(key_dim + value_dim);
}

// One block: a tile of queries of one head.
template <int kKeyDim, int kValueDim, class Value>
class AttentionBlock {
 public:
  __device__ AttentionBlock(const PromptParams& prompt, const Segment& segment,
                            const int32_t* pages, int tile, int head, void* shared)
      : prompt_(prompt),
        segment_(segment),
        pages_(pages + segment.sequence.first_page),
        head_(head),
        shared_(shared_address(shared)),
        own_(prompt, {segment, tile}, head) {
    key_column_ = kExpanded ? (head - prompt.first_head) * kExpandedDim
                            : head / (prompt.heads * 2 * kKeyDim / prompt.cache.cols) * kKeyDim;
  }

  __device__ void run() {
    const int tiles = own_.key_tiles();
    if (tiles == 0) return;
    request_keys(0);
    load_queries();
    if (kExpanded && segment_.key_begin > 0) own_.resume();

    float scores[kKeys / 8][4] = {};
    uint32_t weights[kKeys / 16][4];
    start_transposed_product(scores, queries_, keys(0));
    request_after(0, tiles);
    finish_products<0>(scores);
    own_.weigh(scores, 0);
    own_.softmax.rescale();
    pack_weights(scores, weights);
    for (int tile = 1; tile < tiles; ++tile) {
      widen_keys(tile);
      widen_values(tile - 1);
      publish_tiles();
      start_transposed_product(scores, queries_, keys(tile));
      request_after(tile, tiles);
      start_product(own_.softmax.out, weights, values(tile - 1));
      finish_products<1>(scores);
      own_.weigh(scores, tile);
      finish_products<0>(own_.softmax.out);
      own_.rescale();
      pack_weights(scores, weights);
    }
    widen_values(tiles - 1);
    publish_tiles();
    start_product(own_.softmax.out, weights, values(tiles - 1));
    finish_products<0>(own_.softmax.out);

    kExpanded&& own_.has_later_keys() ? own_.suspend() : own_.store();
  }

 private:
  static constexpr bool kExpanded = kKeyDim != kValueDim;

  __device__ KeyTile keys(int tile) const {
    return {shared_ + (tile & 1) * KeyTile::bytes(kKeyDim)};
  }
  __device__ KeyTile values(int tile) const {
    return {shared_ + 2 * KeyTile::bytes(kKeyDim) + (tile & 1) * KeyTile::bytes(kValueDim)};
  }

  // Copies kCols columns of a tile's rows of the cache, a page at a time.
  template <int kCols>
  __device__ void request_cached(KeyTile into, int col, int tile) const {
#pragma unroll
    for (int key = 0; key < kKeys; key += kPageSize) {
      const int position = own_.first_key(tile) + key;
      const int64_t page = position < own_.key_end ? pages_[position / kPageSize] : 0;
      into.from(key, 0).fill<kCols, kThreads, kPageSize>(
          prompt_.cache.at<Value>(page * kPageSize, col), prompt_.cache.cols,
          own_.key_end - position);
      if constexpr (std::is_same_v<Value, fp8>) {
        into.from(key, 0).gather_scales<kCols, kThreads, kPageSize>(
            [&](int row) { return prompt_.cache.scale_at(page * kPageSize + row, col / kCols); },
            own_.key_end - position);
      }
    }
  }

  __device__ void request_expanded(KeyTile into, int col, int tile) const {
    const int cols = (prompt_.end_head - prompt_.first_head) * kExpandedDim;
    const int64_t row = segment_.first_key_row + tile * kKeys;
    into.fill<kValueDim, kThreads>(prompt_.expanded + row * cols + col, cols,
                                   own_.key_end - own_.first_key(tile));
  }

  __device__ void request_keys(int tile) const {
    if constexpr (kExpanded) {
      request_expanded(keys(tile), key_column_, tile);
      request_cached<kRopeDim>(keys(tile).from(0, kNopeDim), 0, tile);
    } else {
      request_cached<kKeyDim>(keys(tile), key_column_, tile);
    }
  }

  // What the round after this tile's needs.
  __device__ void request_after(int tile, int tiles) const {
    if (tile + 1 < tiles) request_keys(tile + 1);
    if constexpr (kExpanded) {
      request_expanded(values(tile), key_column_ + kNopeDim, tile);
    } else {
      request_cached<kValueDim>(values(tile), key_column_ + prompt_.cache.cols / 2, tile);
    }
    commit_copies();
  }

  __device__ void widen_keys(int tile) const {
    keys(tile).template widen<kKeyDim, kThreads, Value>();
  }

  __device__ void widen_values(int tile) const {
    values(tile).template widen<kValueDim, kThreads, Value>();
  }

  // They pass through the room of the second tile of keys.
  __device__ void load_queries() {
    static_assert(kKeys == kPromptTileRows);
    keys(1).template fill<kKeyDim, kThreads>(
        prompt_.queries + int64_t{own_.first_row} * prompt_.query_cols + head_ * kKeyDim,
        prompt_.query_cols, own_.rows);
    commit_copies();
    widen_keys(0);
    publish_tiles();
#pragma unroll
    for (int step = 0; step < kKeyDim / 16; ++step) {
      keys(1).load(queries_[step], own_.warp_row(), 16 * step);
    }
    __syncthreads();
  }

  const PromptParams& prompt_;
  const Segment& segment_;
  const int32_t* pages_;
  int key_column_;
  int head_;
  uint32_t shared_;
  QueryTile<kValueDim> own_;
  uint32_t queries_[kKeyDim / 16][4];
};

template <int kKeyDim, int kValueDim, class Value>
__global__ __launch_bounds__(kThreads,
                             1) void prompt_kernel(const PromptParams prompt,
                                                   const __grid_constant__ PromptLaunch piece,
                                                   const int32_t* pages, Stamp stamp) {
  extern __shared__ __align__(kTileAlignment) char shared[];
  // Later queries see more keys, so they go first.
  const int tile = piece.tiles - 1 - blockIdx.y;
  const int head = prompt.first_head + blockIdx.z * kHeadsTogether + blockIdx.x;
  AttentionBlock<kKeyDim, kValueDim, Value> attender(prompt, piece.find(&Segment::first_tile, tile),
                                                     pages, tile, head, shared);
  enter_op(stamp);
  if (head < prompt.end_head) attender.run();
}

template <int kKeyDim, int kValueDim, class Value>
void attend(const Context& context, const PromptParams& prompt, const PromptLaunch& piece) {
  const int heads = prompt.end_head - prompt.first_head;
  const dim3 grid(std::min(heads, kHeadsTogether), piece.tiles, ceil_div(heads, kHeadsTogether));
  launch(context, prompt_kernel<kKeyDim, kValueDim, Value>,
         {grid, dim3(kThreads), shared_bytes(kKeyDim, kValueDim)}, prompt, piece,
         context.device_batch.pages, context.stamp);
}

}  // namespace

void attend_expanded(const Context& context, const PromptParams& prompt,
                     const PromptLaunch& piece) {
  if (context.generation == kHopper) return attend_expanded_on_hopper(context, prompt, piece);
  attend<kMlaQueryDim, kMlaValueDim, bf16>(context, prompt, piece);
}

void attend_paged(const Context& context, const PromptParams& prompt, const PromptLaunch& piece,
                  int head_dim) {
  if (prompt.cache.is_fp8()) {
    (head_dim == 64 ? attend<64, 64, fp8> : attend<128, 128, fp8>)(context, prompt, piece);
  } else {
    (head_dim == 64 ? attend<64, 64, bf16> : attend<128, 128, bf16>)(context, prompt, piece);
  }
}

}  // namespace lockstep::cuda
