#include "backend/cuda/gemm/operands.cuh"
#include "backend/cuda/gemm/shares.cuh"
#include "backend/cuda/gemm/wgmma.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/prefetch.cuh"

// Products of few rows and many FP8 weights, on Hopper. As in streaming.cu, the weights are
// widened and the input stays bfloat16. But the blocks are persistent, and the copy engine feeds
// them.
//   Tiles: 128 weight rows (gated: 64 of gate and 64 of up) by up to 8 rows of input, in stages
//          of 128 columns. Some are cut along k, so that all blocks have the same work.
//   Warps: one requests weights, one input, and eight multiply 16 weight rows each, with mma.sync.
//   Bound: reading the weights. The experts' second product has room beside the first, and so
//          fills its stages before that one has ended.
namespace lockstep::cuda {
namespace {

constexpr int kWarps = 8;  // That multiply.
constexpr int kThreads = (2 + kWarps) * kWarpSize;
constexpr int kItemRows = kWarps * kChunkRows;
constexpr int kHalfRows = kItemRows / 2;
constexpr int kSlotBytes = kStreamingTileRows * kItemRows * sizeof(float);

// All of a stage but its weights.
struct Stage {
  uint4 input[kStreamingTileRows][kScaleCols / 8 + 1];  // The padding spreads it over the banks.
  float scales[kItemRows / 8];                          // Of each eight weight rows.
  Barrier full;
  Barrier empty;
  Share share;  // Only in its first stage.
};

using StageWeights = uint4[kItemRows][kChunkPieces];  // With the copy engine's swizzle.

// Two blocks of one launch on one multiprocessor would hold up all the others. So a launch takes
// over half of its shared memory, unless it is the experts' second product, which takes the rest.
constexpr int kStageBytes = sizeof(StageWeights) + sizeof(Stage);
constexpr int kStages = 7;
constexpr int kSecondStages = 5;
static_assert(2 * kStages * kStageBytes > kMostSharedBytes &&
              (kStages + kSecondStages) * kStageBytes + 1024 + 2 * sizeof(Barrier) <=
                  kMostSharedBytes);

struct Shared {
  StageWeights* weights;
  Stage* stages;
  Barrier* entered;
};

// The dense and the routed product have the same k.
struct Plan {
  CUtensorMap dense_weights;
  CUtensorMap routed_weights;
  WorkList list;
  Workspace workspace;
  Sharing sharing;
  int stages;
  int pace = 0;  // Clock cycles from one early request to the next.
};

#if LOCKSTEP_HOPPER
// Early requests keep memory's pace, or they would queue ahead of the kernels that still run.
__device__ void fetch_weights(const Plan& plan, const Shared& shared, Stamp stamp) {
  const WorkList& list = plan.list;
  LateEntry entry{stamp};
  if (list.needs_routing()) entry.enter();
  StageCursor cursor{0, 1};
  int64_t due = clock64();
  for_shares(plan, [&](const Share& share, const Share& own, bool owns) {
    const WorkItem& work = share.work;
    const Product& product = list.product_of(work);
    const int to_second_half = list.gemm.gated() ? product.n : kHalfRows;
    const float* scales = product.scales.of_row(list.weight_row(work, lane() % 16 * 8));
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, cursor.advance(plan.stages)) {
      if (cursor.parity == 0) entry.enter();
      while (!entry.entered && clock64() < due && !has_passed(*shared.entered, 0)) __nanosleep(40);
      due += plan.pace;
      __syncwarp();
      Stage& stage = shared.stages[cursor.stage];
      const int step = share.first_step + i;
      stage.empty.wait(cursor.parity);
      if (owns && i == 0) stage.share = own;
      if (lane() < kItemRows / 8) {
        copy_float_async(shared_address(stage.scales + lane()), scales + step);
        stage.full.await_copies();
      }
      __syncwarp();
      if (owns) stage.full.arrive_expecting(sizeof(StageWeights));
      __syncwarp();
      if (!elect_one()) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        copy_tile(shared_address(shared.weights[cursor.stage][half * kHalfRows]),
                  work.routed ? plan.routed_weights : plan.dense_weights,
                  work.weight_row + half * to_second_half, step * kScaleCols, stage.full,
                  work.alone ? L2Hint::kEvictFirst : L2Hint::kNormal);
      }
    }
  });
  entry.enter();
  // One more stage, whose share has no steps.
  Stage& stage = shared.stages[cursor.stage];
  stage.empty.wait(cursor.parity);
  if (lane() != 0) return;
  stage.share.steps = 0;
  stage.full.arrive();
  stage.full.arrive();
}

// A lane takes a row.
__device__ void fetch_input(const Plan& plan, const Shared& shared, Stamp stamp) {
  constexpr int kRowBytes = kScaleCols * sizeof(bf16);
  const WorkList& list = plan.list;
  LateEntry entry{stamp};
  if (list.needs_routing()) entry.enter();
  StageCursor cursor{0, 1};
  for_shares(plan, [&](const Share& share, const auto&... /*others*/) {
    const WorkItem& work = share.work;
    const Product& product = list.product_of(work);
    const int64_t row = list.source_row(work, min(lane(), work.rows - 1));
    const bf16* source = static_cast<const bf16*>(product.in) + row * product.in_cols() +
                         list.slice_of(work) * product.k + share.first_step * kScaleCols;
    entry.enter();
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, cursor.advance(plan.stages)) {
      Stage& stage = shared.stages[cursor.stage];
      stage.empty.wait(cursor.parity);
      if (lane() == 0) stage.full.arrive_expecting(work.rows * kRowBytes);
      if (lane() >= work.rows) continue;
      copy_bytes(shared_address(stage.input[lane()]), source + i * kScaleCols, kRowBytes,
                 stage.full);
    }
  });
  entry.enter();
}

// One step of a quad's upper and lower row.
__device__ void multiply_step(const Shared& shared, int index, const int (&rows)[2],
                              float (&sums)[4]) {
  const Stage& stage = shared.stages[index];
  WeightPieces weights;
  Fp8Operand operand;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int piece = lane_piece(half);
    weights.upper[half] = shared.weights[index][rows[0]][piece ^ rows[0] % 8];
    weights.lower[half] = shared.weights[index][rows[1]][piece ^ rows[0] % 8];
    for (int i = 0; i < 2; ++i) operand.input[half][i] = stage.input[lane() / 4][2 * piece + i];
    operand.scales[half] = stage.scales[rows[half] / 8];
  }
  operand.multiply(weights, sums);
}

__device__ void consume(const Plan& plan, const Shared& shared, int warp) {
  const WorkList& list = plan.list;
  const bool gated = list.gemm.gated();
  // Two neighbouring quads take rows four apart, which the swizzle puts into different banks.
  const int upper = warp * (gated ? 8 : kChunkRows) + lane() / 8 + lane() / 4 % 2 * 4;
  const int rows[] = {upper, upper + (gated ? kHalfRows : 8)};
  for (StageCursor cursor;;) {
    shared.stages[cursor.stage].full.wait(cursor.parity);
    float sums[1][4] = {};
    const Share share = shared.stages[cursor.stage].share;
    if (share.steps == 0) return;
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, cursor.advance(plan.stages)) {
      Stage& stage = shared.stages[cursor.stage];
      stage.full.wait(cursor.parity);
      multiply_step(shared, cursor.stage, rows, sums[0]);
      stage.empty.arrive();
    }
    if (share.parts > 1 && !add_parts<kWarps, kSlotBytes>(sums, share, plan.workspace, warp))
      continue;
    const WorkItem& work = share.work;
    const int cols = list.product_of(work).n - work.first_col;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane() % 4 * 2 + i;
      if (row >= work.rows || upper >= cols) continue;
      list.store(work, row, upper,
                 gated ? list.gate(work, sums[0][i], sums[0][2 + i]) : sums[0][i]);
      if (!gated && rows[1] < cols) list.store(work, row, rows[1], sums[0][2 + i]);
    }
  }
}
#endif

__global__ __launch_bounds__(kThreads, 2) void few_rows_gemm(const __grid_constant__ Plan plan,
                                                             Stamp stamp) {
#if LOCKSTEP_HOPPER
  extern __shared__ __align__(kTileAlignment) std::byte bytes[];
  auto* weights = reinterpret_cast<StageWeights*>(bytes);
  auto* stages = reinterpret_cast<Stage*>(weights + plan.stages);
  const Shared shared{weights, stages, reinterpret_cast<Barrier*>(stages + plan.stages)};
  if (!plan.list.gemm.gated()) let_next_kernel_start();
  if (threadIdx.x < plan.stages) {
    shared.stages[threadIdx.x].full.init(2);
    shared.stages[threadIdx.x].empty.init(kWarps * kWarpSize);
    if (threadIdx.x == 0) shared.entered->init(1);
    fence_async_proxy();
  }
  if (threadIdx.x == kWarpSize && plan.list.dense_items > 0) prefetch_map(plan.dense_weights);
  if (threadIdx.x == kWarpSize && plan.list.gemm.max_tiles > 0) prefetch_map(plan.routed_weights);
  __syncthreads();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp == kWarps) return fetch_weights(plan, shared, stamp);
  if (warp > kWarps) return fetch_input(plan, shared, stamp);
  enter_op(stamp);
  if (threadIdx.x == 0) shared.entered->arrive();
  consume(plan, shared, warp);
#else
  __trap();
#endif
}

}  // namespace

void run_fp8_few_rows(const Context& context, const GroupedGemm& gemm) {
  const auto map_of = [&](const Product& product, int64_t matrices) {
    return make_tensor_map(product.weights, matrices * (gemm.gated() ? 2 : 1) * product.n,
                           product.k, product.k, kHalfRows, DType::kF8E4M3);
  };
  Plan plan{.list = {gemm, kStreamingTileRows, gemm.gated() ? kHalfRows : kItemRows},
            .workspace = context.workspace,
            .sharing = {context, gemm.any_product().k / kScaleCols, /*least_steps=*/4,
                        slots_in_workspace(kWarps, kSlotBytes)},
            .stages = gemm.max_tiles > 0 && !gemm.gated() ? kSecondStages : kStages};
  if (gemm.max_tiles == 0)
    plan.pace = plan.sharing.blocks() * sizeof(StageWeights) / kMemoryBytesPerCycle;
  if (gemm.dense_rows > 0) plan.dense_weights = map_of(gemm.dense, 1);
  if (gemm.max_tiles > 0) plan.routed_weights = map_of(gemm.routed, gemm.experts);
  launch(context, few_rows_gemm,
         {dim3(plan.sharing.blocks()), dim3(kThreads),
          plan.stages * kStageBytes + int{sizeof(Barrier)}},
         plan, context.stamp);
}

}  // namespace lockstep::cuda
