#include <algorithm>

#include "backend/cuda/attention/products.cuh"
#include "backend/cuda/attention/prompt.cuh"
#include "base/range.h"

// Expands cached latents into each head's keys and values: latents * kv_up^T. It reads the latents
// from their pages, where a library would need them gathered first.
//   Tiles: two pages of 64 latents by 64 outputs at a time, with the weights in two stages.
//   Warps: each of two warpgroups holds one page in registers. All copy the next weights and store
//          the last tile's results while a product runs.
//   Bound: the tensor cores.
namespace lockstep::cuda {
namespace {

constexpr int kPages = 2;  // Of a block: one for each warpgroup, which holds it in registers.
constexpr int kThreads = kPages * kWarpgroupSize;
static_assert(kPages * kPageSize == kPromptKeys);
constexpr int kTileOutputs = 64;
constexpr int kMostTiles = 16;  // Of a block.

using Stage = Panels<kTileOutputs>;
constexpr int kStageBytes = Stage::bytes(kLatentDim);

struct Expansion {
  Plane cache;
  const bf16* kv_up;
  bf16* out;
  int out_cols;
  int block_tiles;
};

struct Page {
  int64_t first_row;  // In the cache.
  int keys;
};

__device__ Page page_at(const PromptLaunch& piece, const int32_t* pages, int row) {
  const Segment& segment = piece.find(&Segment::first_key_row, row);
  const int position = segment.key_begin + row - segment.first_key_row;
  if (position >= segment.key_end) return {0, 0};
  const int64_t page = pages[segment.sequence.first_page + position / kPageSize];
  return {page * kPageSize, min(kPageSize, segment.key_end - position)};
}

template <class Value>
__device__ void request_page(Stage into, const Plane& cache, Page page) {
  into.fill<kLatentDim, kThreads>(cache.at<Value>(page.first_row), cache.cols, page.keys);
  if constexpr (std::is_same_v<Value, fp8>) {
    into.gather_scales<kLatentDim, kThreads>(
        [&](int row) { return cache.scale_at(page.first_row + row); }, page.keys);
  }
}

// The grid is [pairs of pages, runs of tiles of outputs].
template <class Value>
__global__ __launch_bounds__(kThreads,
                             1) void expand_kernel(const Expansion expansion,
                                                   const __grid_constant__ PromptLaunch piece,
                                                   const int32_t* pages, Stamp stamp) {
  extern __shared__ __align__(kTileAlignment) char shared[];
  const auto stage = [&](int i) { return Stage{shared_address(shared) + (i & 1) * kStageBytes}; };
  const auto request_weights = [&](int tile) {
    stage(tile).template fill<kLatentDim, kThreads>(
        expansion.kv_up + tile * kTileOutputs * kLatentDim, kLatentDim, kTileOutputs);
    commit_copies();
  };
  const int first_row = blockIdx.x * kPages * kPageSize;
  const Page first = page_at(piece, pages, first_row);
  const Page second = page_at(piece, pages, first_row + kPageSize);
  enter_op(stamp);

  static_assert(kTileOutputs == kPageSize);  // The latents pass through the weights' stages.
  request_page<Value>(stage(0), expansion.cache, first);
  request_page<Value>(stage(1), expansion.cache, second);
  commit_copies();
  for (int i = 0; i < kPages; ++i) stage(i).template widen<kLatentDim, kThreads, Value>();
  publish_tiles();
  const int warp_row = threadIdx.x / kWarpSize * 16;
  uint32_t latents[kLatentDim / 16][4];
#pragma unroll
  for (int step = 0; step < kLatentDim / 16; ++step) {
    stage(warp_row / kPageSize).load(latents[step], warp_row % kPageSize, 16 * step);
  }
  __syncthreads();

  bf16* out = expansion.out + int64_t{first_row + warp_row} * expansion.out_cols;
  const int begin = blockIdx.y * expansion.block_tiles;
  const int end = min(begin + expansion.block_tiles, expansion.out_cols / kTileOutputs);
  float sums[kTileOutputs / 8][4] = {};
  float finished[kTileOutputs / 8][4] = {};
  request_weights(begin);
  for (int tile = begin; tile < end; ++tile) {
    publish_tiles();
    if (tile + 1 < end) request_weights(tile + 1);
    start_transposed_product(sums, latents, stage(tile));
    store_sums(finished, out + (tile - 1) * kTileOutputs, expansion.out_cols,
               tile > begin ? 16 : 0);
    finish_products<0>(sums);
#pragma unroll
    for (int i = 0; i < kTileOutputs / 2; ++i) finished[i / 4][i % 4] = sums[i / 4][i % 4];
  }
  store_sums(finished, out + (end - 1) * kTileOutputs, expansion.out_cols, 16);
}

}  // namespace

void expand_latents(const Context& context, const op::MlaAttention& op, const PromptLaunch& piece,
                    Range heads, bf16* out) {
  const int out_cols = static_cast<int>(heads.size()) * kExpandedDim;
  const bf16* kv_up = context.data<bf16>(op.kv_up) + heads.begin * kExpandedDim * kLatentDim;
  const int tiles = out_cols / kTileOutputs;
  const int pairs = ceil_div(piece.key_rows, kPages * kPageSize);
  const int runs_at_once = std::max(1, context.multiprocessors / pairs);
  const int block_tiles = std::min<int>(kMostTiles, ceil_div(tiles, runs_at_once));
  const Plane cache = Plane::of(context, op.cache);
  launch(context, cache.is_fp8() ? expand_kernel<fp8> : expand_kernel<bf16>,
         {dim3(pairs, ceil_div(tiles, block_tiles)), dim3(kThreads), 2 * kStageBytes},
         Expansion{cache, kv_up, out, out_cols, block_tiles}, piece, context.device_batch.pages,
         context.stamp);
}

}  // namespace lockstep::cuda
