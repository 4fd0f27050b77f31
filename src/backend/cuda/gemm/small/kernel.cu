#include <algorithm>

#include "backend/cuda/gemm/small/reduce.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/prefetch.cuh"

// Small dense products in bfloat16 or FP8, one or two to a launch.
//   Tiles: a panel of 64 weight rows (gated: one of gate and one of up) by 8 to 64 rows of input,
//          128 columns of k to a stage. The blocks of a cluster split k (reduce.cuh).
//   Warps: a warpgroup multiplies each panel (multiply.cuh). One warp requests the weights, and one
//          the input (fetch.cuh).
//   Bound: latency. So a block fills its stages with weights while the kernels before it still run,
//          and is small enough to have room beside them.
namespace lockstep::cuda::small {
namespace {

constexpr int kFetchingThreads = 2 * kWarpSize;

#if LOCKSTEP_HOPPER

// Lane i returns the scale of this warp's weights in step i.
template <int kRows>
__device__ float load_scales(const Block<kRows>& block) {
  const int row = first_row_of_warp();
  if (block.first_col + row >= block.product.n || lane() >= block.steps) return 0;
  const int panel = threadIdx.x / kWarpgroupSize;
  return block.product.scales.of_row(block.weight_row(panel) + row)[block.first_step + lane()];
}

template <bool kFp8, int kRows>
__device__ __forceinline__ void multiply(const Block<kRows>& block, Stamp stamp,
                                         float (&sums)[kRows / 8][4]) {
  const float scales = kFp8 ? load_scales(block) : 1;
  const int panel = threadIdx.x / kWarpgroupSize;
  const Multiplier<kRows, kFp8> multiplier(2 * block.kInputTileBytes +
                                           panel * (kFp8 ? 1 : 2) * kPanelTileBytes);
  begin_work(stamp);
  if (threadIdx.x == 0) block.barriers.entered.arrive();
  StageCursor cursor;
#pragma unroll 1
  for (int step = 0; step < block.steps; ++step, cursor.advance(block.stages)) {
    const float scale = kFp8 ? __shfl_sync(kWholeWarp, scales, step) : 1;
    block.barriers.full[cursor.stage].wait(cursor.parity);
    multiplier.add_step(block.address_of(cursor.stage), scale, sums);
    if (step + block.stages < block.steps) block.barriers.empty[cursor.stage].arrive();
  }
}

#endif

template <int kRows>
__global__ __launch_bounds__(
    2 * kWarpgroupSize + kFetchingThreads,
    most_resident_blocks(kRows, 2)) void small_gemm(const __grid_constant__ Plan plan,
                                                    Stamp stamp) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(kTileAlignment) std::byte memory[];
  const Block<kRows> block(plan, shared_address(memory));
  const int multiplying = panels_of(block.job.list.gemm) * kWarpgroupSize;
  if (!block.job.list.gemm.gated()) let_next_kernel_start(stamp);
  if (threadIdx.x < block.stages) {
    block.barriers.full[threadIdx.x].init(1 + (block.kLanesCopy ? kWarpSize : 1));
    block.barriers.empty[threadIdx.x].init(multiplying);
    if (threadIdx.x == 0) block.barriers.entered.init(1);
    fence_async_proxy();
  }
  if (threadIdx.x == multiplying) {
    prefetch_map(block.job.weights);
    if (!block.kLanesCopy) prefetch_map(plan.input);
  }
  __syncthreads();

  const int first_thread = settled(threadIdx.x);
  if (first_thread >= multiplying + kFetchingThreads) return;  // Only the other job needs it.
  if (first_thread >= multiplying) {
    if (Reduction<kRows>::meets_early()) arrive_in_cluster();
    if (first_thread > multiplying) {
      fetch_input(plan, block, stamp);
    } else if (elect_one()) {
      fetch_weights(plan, block, stamp);
    }
    __syncwarp();
    if (Reduction<kRows>::meets_early()) wait_for_cluster();
    return;
  }
  const Reduction<kRows> reduction(block);
  float sums[kRows / 8][4] = {};
  if (block.product.format == Format::kBf16) {
    multiply<false>(block, stamp, sums);
  } else {
    multiply<true>(block, stamp, sums);
  }
  reduction.finish(sums);
  end_work(stamp);
#else
  __trap();
#endif
}

Job job_of(const GroupedGemm& gemm, const Shape& shape, int steps, int room) {
  const Product& product = gemm.dense;
  const int bytes = stage_bytes(gemm, shape.tile_rows);
  return {
      make_tensor_map(product.weights, int64_t{product.n} * panels_of(gemm), product.k, product.k,
                      kPanelRows, product.format == Format::kBf16 ? DType::kBF16 : DType::kF8E4M3),
      WorkList(gemm, shape.tile_rows, kPanelRows), std::min({kMostStages, steps, room / bytes}),
      bytes};
}

auto* kernel_for(int tile_rows) {
  if (tile_rows == 8) return small_gemm<8>;
  if (tile_rows == 16) return small_gemm<16>;
  return tile_rows == 32 ? small_gemm<32> : small_gemm<kMostTileRows>;
}

}  // namespace

void run(const Context& context, Products gemms) {
  const Shape shape = choose_shape(context, gemms);
  const GroupedGemm& first = gemms[0];
  const Product& product = first.dense;
  const int all_steps = ceil_div(product.k, kScaleCols);
  const int most_steps = ceil_div(all_steps, shape.parts);
  const int inbox = inbox_bytes(shape, panels_of(first));
  const bool apart = has_own_inbox(shape.tile_rows);
  const int room = shape.shared_bytes - (apart ? inbox : 0);
  Plan plan{.input = make_tensor_map(product.in, first.dense_rows, product.in_cols(),
                                     product.in_cols(), kMostTileRows),
            .jobs = {job_of(first, shape, most_steps, room),
                     job_of(gemms.back(), shape, most_steps, room)},
            .first_clusters = static_cast<int>(ceil_div(product.n, kPanelRows)),
            .steps = all_steps / shape.parts,
            .longer_parts = all_steps % shape.parts,
            .pace = static_cast<int>(weight_bytes(gemms) / most_steps / kMemoryBytesPerCycle)};
  dim3 grid(shape.parts, 0, ceil_div(first.dense_rows, shape.tile_rows));
  int ring_bytes = 0;
  for (const Job& job : std::span(plan.jobs, gemms.size())) {
    grid.y += ceil_div(job.list.gemm.dense.n, kPanelRows);
    ring_bytes = std::max(ring_bytes, job.stages * job.stage_bytes);
  }
  plan.inbox_offset = apart ? ring_bytes : 0;
  plan.barriers_offset = std::max(ring_bytes, plan.inbox_offset + inbox);
  LaunchDims dims{grid, dim3(panels_of(first) * kWarpgroupSize + kFetchingThreads),
                  plan.barriers_offset + static_cast<int>(sizeof(Barriers)), shape.parts};
  // For the lowest tiles, room for the kernels after it is worth more.
  if (shape.tile_rows > 8 && int64_t{grid.x} * grid.y * grid.z <= context.multiprocessors &&
      context.stamp.overlap != Overlap::kBeside) {
    limit_crowding(dims, 1);
  }
  launch(context, kernel_for(shape.tile_rows), dims, plan, context.stamp);
}

}  // namespace lockstep::cuda::small
