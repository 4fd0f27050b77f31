#include <algorithm>

#include "backend/cuda/gemm/wgmma.cuh"
#include "backend/cuda/gemm/work.cuh"
#include "backend/cuda/launch.cuh"

// Bfloat16 products that are too small for hopper.cu's tiles to fill the GPU, with k in one piece.
// Unless the output is float32, it adds in the same order as that kernel, and gives the same bits.
//   Tiles: 64 rows of weights (gated: 64 of gate and 64 of up) by up to 64 rows of input,
//          64 columns of k to a stage.
//   Warps: one fetches, and fills the stages with weights while the kernel before still runs. One
//          warpgroup multiplies.
//   Bound: what one multiprocessor can read, and the latency of each product in the chain.
namespace lockstep::cuda {
namespace {

constexpr int kPanelRows = 64;
constexpr int kMostInputRows = 64;
constexpr int kPanelBytes = kPanelRows * kTileRowBytes;
constexpr int kMostStages = 20;
constexpr int kThreads = kWarpgroupSize + kWarpSize;
// The tensor cores cut off what they add up. A float32 result would show that, so its sums move out
// after so many columns.
constexpr int kChainCols = 512;

struct Plan {
  WorkList list;
  int stages = 0;
  int stage_bytes = 0;  // The panels, then the input.
  CUtensorMap dense_weights{};
  CUtensorMap dense_input{};
  CUtensorMap routed_weights{};
};

#if LOCKSTEP_HOPPER

struct Ring {
  Barrier* full;
  Barrier* empty;
  uint32_t base;
};

// A dense product's input comes by TMA, and the lanes gather that of an expert.
template <int kPanels>
__device__ void produce(const Plan& plan, const WorkItem& work, const Ring& ring, Stamp stamp) {
  const Product& product = plan.list.product_of(work);
  const bool leads = elect_one();
  const auto fetch_weights = [&](int stage, int col) {
    if (!leads) return;
    ring.full[stage].arrive_expecting(work.routed ? kPanels * kPanelBytes : plan.stage_bytes);
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_tile(ring.base + stage * plan.stage_bytes + panel * kPanelBytes,
                work.routed ? plan.routed_weights : plan.dense_weights,
                work.weight_row + panel * product.n, col, ring.full[stage],
                work.alone ? L2Hint::kEvictFirst : L2Hint::kNormal);
    }
  };
  const int early_cols = min(plan.stages * kTileCols, product.k);
  for (int col = 0; col < early_cols; col += kTileCols) fetch_weights(col / kTileCols, col);
  enter_op(stamp);

  const bf16* sources[kMostThinExpertRows / 4] = {};
#pragma unroll
  for (int i = 0; i < kMostThinExpertRows / 4; ++i) {
    const int row = min(4 * i + lane() / 8, work.rows - 1);
    sources[i] = static_cast<const bf16*>(product.in) + lane() % 8 * 8 +
                 int64_t{plan.list.source_row(work, row)} * product.k;
  }
  StageCursor cursor;
  for (int col = 0; col < product.k; col += kTileCols, cursor.advance(plan.stages)) {
    if (col >= early_cols) {
      ring.empty[cursor.stage].wait(cursor.parity ^ 1);
      fetch_weights(cursor.stage, col);
    }
    const uint32_t input = ring.base + cursor.stage * plan.stage_bytes + kPanels * kPanelBytes;
    if (!work.routed) {
      if (leads) copy_tile(input, plan.dense_input, work.first_row, col, ring.full[cursor.stage]);
      __syncwarp();
      continue;
    }
#pragma unroll
    for (int i = 0; i < kMostThinExpertRows / 4; ++i) {
      const int row = 4 * i + lane() / 8;
      copy_async(input + row * kTileRowBytes + (lane() ^ row) % 8 * 16, sources[i] + col,
                 col + lane() % 8 * 8 < product.k);
    }
    ring.full[cursor.stage].arrive_after_copies();
  }
  commit_copies();
  wait_for_copies<0>();
}

// Adds the products of the next `cols` columns to `sums`.
template <int kRows, int kPanels>
__device__ __forceinline__ void multiply(const Plan& plan, const Ring& ring, StageCursor& cursor,
                                         int cols, WgmmaSums (&sums)[kPanels]) {
  int finishing = -1;  // The stage of the products before.
#pragma unroll 1
  for (; cols > 0; cols -= kTileCols, cursor.advance(plan.stages)) {
    // Descriptors count 16 bytes.
    const uint64_t panels = tile_descriptor(ring.base + cursor.stage * plan.stage_bytes);
    const uint64_t input = panels + kPanels * kPanelBytes / 16;
    ring.full[cursor.stage].wait(cursor.parity);
    fence_async_proxy();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kPanels * kTileCols / 16; ++i) {
      const int step = i / kPanels * 2;
      wgmma<kRows>(sums[i % kPanels], panels + i % kPanels * kPanelBytes / 16 + step, input + step);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (finishing >= 0 && lane() == 0) ring.empty[finishing].arrive();
    finishing = cursor.stage;
  }
  wgmma_wait<0>();
  if (lane() == 0) ring.empty[finishing].arrive();
#pragma unroll
  for (int i = 0; i < kPanels * kRows / 2; ++i) {
    asm volatile("" : "+f"(sums[i % kPanels][i / kPanels])::"memory");
  }
}

template <int kRows, int kPanels>
__device__ void consume(const Plan& plan, const WorkItem& work, const Ring& ring) {
  const Product& product = plan.list.product_of(work);
  const int k = __shfl_sync(kWholeWarp, product.k, 0);
  const int chain = plan.list.gemm.epilogue == Epilogue::kStoreFloat ? kChainCols : k;
  float results[kRows / 2] = {};
  StageCursor cursor;
#pragma unroll 1
  for (int col = 0; col < k; col += chain) {
    WgmmaSums sums[kPanels];
#pragma unroll
    for (int i = 0; i < kPanels * kMaxWgmmaCols / 2; ++i) sums[i % kPanels][i / kPanels] = 0;
    multiply<kRows>(plan, ring, cursor, min(chain, k - col), sums);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const float sum =
          kPanels == 1 ? sums[0][i] : plan.list.gate(work, sums[0][i], sums[kPanels - 1][i]);
      results[i] = col == 0 ? sum : results[i] + sum;
    }
  }
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    const int row = i / 4 * 8 + lane() % 4 * 2 + i % 2;
    const int col = threadIdx.x / kWarpSize * 16 + lane() / 4 + i / 2 % 2 * 8;
    if (row < work.rows && work.first_col + col < product.n) {
      plan.list.store(work, row, col, results[i]);
    }
  }
}

#endif

template <int kRows, int kPanels>
__global__ __launch_bounds__(kThreads) void thin_gemm(const __grid_constant__ Plan plan,
                                                      Stamp stamp) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(kTileAlignment) std::byte memory[];
  auto* barriers = reinterpret_cast<Barrier*>(memory + plan.stages * plan.stage_bytes);
  const Ring ring{barriers, barriers + plan.stages, shared_address(memory)};
  const bool gated = kPanels > 1;
  const bool routed = blockIdx.x >= plan.list.dense_items;
  if (!gated) let_next_kernel_start();
  if (threadIdx.x < plan.stages) {
    ring.full[threadIdx.x].init(routed ? 1 + kWarpSize : 1);
    ring.empty[threadIdx.x].init(kWarpgroupSize / kWarpSize);
    fence_async_proxy();
  }
  __syncthreads();
  if (gated && routed) enter_op(stamp);
  const WorkItem work = plan.list[blockIdx.x];
  if (__shfl_sync(kWholeWarp, work.rows, 0) == 0) return enter_op(stamp);
  if (__shfl_sync(kWholeWarp, threadIdx.x / kWarpgroupSize, 0) > 0) {
    return produce<kPanels>(plan, work, ring, stamp);
  }
  enter_op(stamp);
  consume<kRows, kPanels>(plan, work, ring);
#else
  __trap();
#endif
}

}  // namespace

void run_thin(const Context& context, const GroupedGemm& gemm) {
  const int rows = gemm.dense_rows <= 16 ? 16 : kMostInputRows;
  const int panels = gemm.gated() ? 2 : 1;
  Plan plan{WorkList(gemm, rows, kPanelRows)};
  const int blocks = plan.list.max_items();
  // A few blocks that had to wait for a place would run almost alone.
  const int64_t crowd = ceil_div(blocks, context.multiprocessors);
  const int room = (crowd == 1 ? 200 : crowd == 3 ? 72 : 108) << 10;
  plan.stage_bytes = panels * kPanelBytes + rows * kTileRowBytes;
  plan.stages = std::min(kMostStages, room / plan.stage_bytes);
  const auto weights_of = [&](const Product& product, int64_t matrices) {
    return make_tensor_map(product.weights, matrices * panels * product.n, product.k, product.k,
                           kPanelRows);
  };
  if (gemm.dense_rows > 0) {
    plan.dense_weights = weights_of(gemm.dense, 1);
    plan.dense_input =
        make_tensor_map(gemm.dense.in, gemm.dense_rows, gemm.dense.k, gemm.dense.k, rows);
  }
  if (gemm.max_tiles > 0) plan.routed_weights = weights_of(gemm.routed, gemm.experts);
  auto* kernel = rows == 16 ? thin_gemm<16, 1> : thin_gemm<kMostInputRows, 1>;
  const int shared_bytes = plan.stages * (plan.stage_bytes + 2 * sizeof(Barrier));
  launch(context, gemm.gated() ? thin_gemm<16, 2> : kernel,
         {dim3(blocks), dim3(kThreads), shared_bytes}, plan, context.stamp);
}

}  // namespace lockstep::cuda
