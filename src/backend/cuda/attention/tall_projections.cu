#include <algorithm>

#include "backend/cuda/attention/mla_projections.cuh"
#include "backend/cuda/attention/products.cuh"

// The two products with kv_up that surround MLA decode, for many rows.
//   Tiles: a block keeps one head's 128 x 512 key rows or value rows in shared memory, and takes 64
//          rows of input at a time.
//   Warps: four warpgroups (two before Hopper) stream their own tiles, each at its own pace.
//   Bound: reading and writing the absorbed queries or outputs.
namespace lockstep::cuda {
namespace {

constexpr int kMostThreads = 4 * kWarpgroupSize;
constexpr int kFewestThreads = 2 * kWarpgroupSize;  // Ampere has no shared memory for more.
constexpr int kTileRows = 64;
constexpr int kPartCols = OperandFeed::kCols;
static_assert(kNopeDim == kPartCols && kMlaValueDim == kPartCols);

using Weights = Panels<kPartCols>;
constexpr int kWeightBytes = Weights::bytes(kLatentDim);

// Each row has all the heads side by side.
struct TallProjection {
  const bf16* in;
  int in_cols;
  const bf16* weights;  // Those of the first head.
  bf16* out;
  int out_cols;
  int rows;
};

// The grid is [heads, blocks that share the rows].
class ProjectionBlock {
 public:
  __device__ ProjectionBlock(const TallProjection& tall, void* shared, Stamp stamp)
      : weights{shared_address(shared)}, feed(weights.base + kWeightBytes) {
    let_next_kernel_start();
    if (threadIdx.x < kFewestThreads) {
      weights.fill<kLatentDim, kFewestThreads>(
          tall.weights + blockIdx.x * kExpandedDim * kLatentDim, kLatentDim, kPartCols);
    }
    commit_copies();
    enter_op(stamp);
  }

  // Of this warpgroup's tiles.
  static __device__ int first_row() {
    return (threadIdx.x / kWarpgroupSize * gridDim.y + blockIdx.y) * kTileRows;
  }
  static __device__ int row_step() { return blockDim.x / kWarpgroupSize * gridDim.y * kTileRows; }
  static __device__ int warp_row() { return threadIdx.x % kWarpgroupSize / kWarpSize * 16; }

  __device__ void request(const TallProjection& tall, int tile_row, int col) const {
    const int row = tile_row + warp_row();
    feed.request(tall.in + int64_t{row} * tall.in_cols + col, tall.in_cols, tall.rows - row);
  }

  static __device__ void store(const TallProjection& tall, const float (&sums)[kPartCols / 8][4],
                               int tile_row, int col) {
    const int row = tile_row + warp_row();
    store_sums(sums, tall.out + int64_t{row} * tall.out_cols + col, tall.out_cols, tall.rows - row);
  }

  const Weights weights;
  const OperandFeed feed;
};

__device__ void copy_rotated_part(const TallProjection& tall, int tile_row) {
  for_own_rows<bf16, kWarpgroupSize, kTileRows>([&](int own, int down, int col) {
    const int64_t row = tile_row + own + down;
    if (row >= tall.rows) return;
    const bf16* from = tall.in + row * tall.in_cols + blockIdx.x * kMlaQueryDim + kNopeDim;
    bf16* to = tall.out + row * tall.out_cols + blockIdx.x * kMlaCacheDim + kLatentDim;
    *reinterpret_cast<uint4*>(to + col) = *reinterpret_cast<const uint4*>(from + col);
  });
}

__global__ __launch_bounds__(kMostThreads, 1) void absorb_tall_kernel(const TallProjection tall,
                                                                      Stamp stamp) {
  extern __shared__ __align__(kTileAlignment) char shared[];
  const ProjectionBlock streamer(tall, shared, stamp);
  const int in_col = blockIdx.x * kMlaQueryDim;
  streamer.request(tall, ProjectionBlock::first_row(), in_col);
  publish_tiles();
  for (int row = ProjectionBlock::first_row(); row < tall.rows;
       row += ProjectionBlock::row_step()) {
    copy_rotated_part(tall, row);
    OperandFeed::Operands queries;
    streamer.feed.take(queries);
    streamer.request(tall, row + ProjectionBlock::row_step(), in_col);
#pragma unroll 1
    for (int col = 0; col < kLatentDim; col += kPartCols) {
      float sums[kPartCols / 8][4] = {};
      start_product(sums, queries, streamer.weights.from(0, col));
      finish_products<0>(sums);
      ProjectionBlock::store(tall, sums, row, blockIdx.x * kMlaCacheDim + col);
    }
  }
  wait_for_copies<0>();
}

__global__ __launch_bounds__(kMostThreads, 1) void unabsorb_tall_kernel(const TallProjection tall,
                                                                        Stamp stamp) {
  extern __shared__ __align__(kTileAlignment) char shared[];
  const ProjectionBlock streamer(tall, shared, stamp);
  const int in_col = blockIdx.x * kMlaCacheDim;
  streamer.request(tall, ProjectionBlock::first_row(), in_col);
  publish_tiles();
  float sums[kPartCols / 8][4] = {};
  for (int row = ProjectionBlock::first_row(); row < tall.rows;
       row += ProjectionBlock::row_step()) {
#pragma unroll 1
    for (int col = 0; col < kLatentDim; col += kPartCols) {
      OperandFeed::Operands latents;
      streamer.feed.take(latents);
      const int next = (col + kPartCols) % kLatentDim;
      streamer.request(tall, next == 0 ? row + ProjectionBlock::row_step() : row, in_col + next);
      start_transposed_product(sums, latents, streamer.weights.from(0, col), /*add=*/col > 0);
      finish_products<0>(sums);
    }
    ProjectionBlock::store(tall, sums, row, blockIdx.x * kMlaValueDim);
  }
  wait_for_copies<0>();
}

void project(const Context& context, void (*kernel)(TallProjection, Stamp),
             const TallProjection& tall, int heads) {
  const int sharers =
      std::clamp<int>(context.multiprocessors / heads, 1, ceil_div(tall.rows, kTileRows));
  const int threads = context.generation >= kHopper ? kMostThreads : kFewestThreads;
  const int shared_bytes = kWeightBytes + threads / kWarpSize * OperandFeed::kBytes;
  launch(context, kernel, {dim3(heads, sharers), dim3(threads), shared_bytes}, tall, context.stamp);
}

}  // namespace

void absorb_tall(const Context& context, const op::MlaAttention& op, Range rows, bf16* absorbed) {
  const int cols = context.cols(op.q);
  project(context, absorb_tall_kernel,
          {context.data<bf16>(op.q) + rows.begin * cols, cols, context.data<bf16>(op.kv_up),
           absorbed, op.heads * kMlaCacheDim, static_cast<int>(rows.size())},
          op.heads);
}

void unabsorb_tall(const Context& context, const op::MlaAttention& op, Range rows,
                   const bf16* merged) {
  const int cols = context.cols(op.out);
  project(context, unabsorb_tall_kernel,
          {merged, op.heads * kMlaCacheDim, context.data<bf16>(op.kv_up) + kNopeDim * kLatentDim,
           context.data<bf16>(op.out) + rows.begin * cols, cols, static_cast<int>(rows.size())},
          op.heads);
}

}  // namespace lockstep::cuda
