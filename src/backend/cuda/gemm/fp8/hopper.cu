#include <algorithm>

#include "backend/cuda/gemm/fp8/fetch.cuh"
#include "backend/cuda/gemm/fp8/multiply.cuh"
#include "backend/cuda/gemm/readahead.cuh"
#include "backend/cuda/launch.cuh"

// Grouped FP8 products with block scales for many rows, with Hopper's wgmma and persistent blocks.
//   Tiles: up to 128 input rows by two panels of 8 to 128 weight rows, 128 columns of k (one block
//          of scales) to a stage. A cluster of two blocks may share a tile's weights ("paired") or
//          split its k ("halved").
//   Warps: one warpgroup fetches by TMA, and gathers routed rows by cp.async (fetch.cuh). Two take
//          64 rows each, and scale each stage's product as they add it to float32 sums
//          (multiply.cuh).
//   Bound: reading the weights up to about 200 rows an expert, and the tensor cores beyond.
namespace lockstep::cuda {
namespace fp8 {
namespace {

// Blocks are persistent, and take items in turn. Where the two blocks of a paired cluster need the
// same weights, each fetches one panel for both.
template <int kPanelRows, bool kPaired = false>
__global__ __launch_bounds__(kThreads, 1) void fp8_gemm(const __grid_constant__ Plan plan,
                                                        Stamp stamp) {
#if LOCKSTEP_HOPPER
  const int warp = uniform(threadIdx.x / kWarpSize);
  const bool fetches = warp < kProducerWarps;
  if (!kPaired && !fetches) prefetch_early<kPanelRows>(plan, warp - kProducerWarps);
  const StageRing ring(plan, threadIdx.x);
  if (threadIdx.x < plan.stages) {
    ring.header().full.init(1 + kWarpSize);
    ring.header().empty.init(releases(kPaired));
    fence_async_proxy();
  }
  if (threadIdx.x == kWarpSize && plan.list.dense_items > 0) {
    prefetch_map(plan.dense.weights);
    prefetch_map(plan.dense.input);
    prefetch_map(plan.dense.output);
  }
  int& entered = ring.entered();
  if (threadIdx.x == 0) entered = 0;
  const bool halved = is_halved<kPanelRows>(plan);
  kPaired || halved ? sync_cluster() : __syncthreads();
  const int early_steps = fetches && !kPaired ? fetch_early<kPanelRows>(plan, warp) : 0;
  if (warp == kThreads / kWarpSize - 1) plan.readahead.run_in_warp(entered);
  enter_op(stamp);
  if (threadIdx.x == kWarpgroupSize) atomicOr(&entered, 1);
  if (fetches) {
    if constexpr (kPanelRows == kMaxPanelRows) shrink_registers<40>();
    produce<kPanelRows, kPaired>(plan, warp, early_steps);
    if (halved) sync_cluster();  // That of join_halves().
  } else {
    if constexpr (kPanelRows == kMaxPanelRows) grow_registers<232>();
    consume<kPanelRows, kPaired>(plan, warp - kProducerWarps);
  }
  // The other block may still arrive at this one's barriers.
  if (kPaired) sync_cluster();
#else
  __trap();
#endif
}

struct Shape {
  int tile_rows;  // Of the dense product.
  int panel_rows;
  bool halved = false;  // As in Plan.
};

WorkList list_of(const GroupedGemm& gemm, const Shape& shape) {
  return {gemm, shape.tile_rows, gemm.gated() ? shape.panel_rows : 2 * shape.panel_rows};
}

// The most rows that a panel can have without ever crossing from one block of scales to the next.
int tallest_panel(const Product& product, bool stacked) {
  const int block_rows = 1 << product.scales.row_shift;
  return stacked ? std::min(block_rows, product.n & -product.n) : block_rows;
}

// Small items keep every multiprocessor busy, and large ones fetch less. Chooses the shape with
// which the busiest block fetches least.
Shape choose_shape(const GroupedGemm& gemm, const Context& context) {
  const int multiprocessors = context.multiprocessors;
  constexpr int kStepCost = 48;   // What a step takes beside its fetching, in rows.
  constexpr int kJoinCost = 700;  // What joining halves takes, likewise.
  int tallest = kMaxPanelRows;
  if (gemm.dense_rows > 0) tallest = tallest_panel(gemm.dense, gemm.gated());
  // One tile of rows is bound by its weights. Short panels share those out more evenly, and a
  // block stores one item while it fetches the next.
  if (gemm.max_tiles == 0 && gemm.dense_rows <= kHopperFp8TileRows && !gemm.gated()) {
    tallest = std::min(tallest, gemm.dense_rows > kConsumerRows ? 32 : 64);
  }
  int routed_tiles = 0;  // A guess: only the device knows.
  int routed_rows = 0;
  if (gemm.max_tiles > 0) {
    tallest = std::min(tallest, tallest_panel(gemm.routed, true));
    routed_tiles = std::max<int>(std::min(gemm.experts, gemm.max_places),
                                 ceil_div(gemm.tokens, kHopperFp8TileRows));
    routed_rows = std::min(kHopperFp8TileRows, gemm.max_places / routed_tiles);
    // Likewise for experts with few rows each.
    if (routed_rows <= kConsumerRows && !gemm.gated()) tallest = std::min(tallest, 64);
  }
  Shape best{};
  int64_t least = INT64_MAX;
  const auto consider = [&](const Shape& shape, int64_t cost) {
    if (cost >= least) return;
    least = cost;
    best = shape;
  };
  const int64_t steps = ceil_div(std::max(gemm.dense.k, gemm.routed.k), kScaleCols);
  for (const int tile_rows : {kHopperFp8TileRows, kConsumerRows}) {
    for (int panel_rows = tallest; panel_rows >= 8; panel_rows /= 2) {
      const WorkList list = list_of(gemm, {tile_rows, panel_rows});
      const int64_t items = list.items_with(routed_tiles);
      const int step_cost =
          2 * panel_rows + std::max(list.dense_tile_rows, routed_rows) + kStepCost;
      consider({tile_rows, panel_rows}, ceil_div(items, multiprocessors) * steps * step_cost);
      if (gemm.max_tiles == 0 && panel_rows <= kMaxHalvedPanelRows &&
          2 * items <= multiprocessors && !context.program.deterministic) {
        consider({tile_rows, panel_rows, true}, ceil_div(steps, 2) * step_cost + kJoinCost);
      }
    }
  }
  return best;
}

Operands operands_of(const Product& product, int rows, int64_t weight_rows, int panel_rows,
                     int input_rows, int tokens) {
  const Fp8Input input = quantised_input(product, product.rounded != nullptr ? tokens : rows);
  const int k = product.k;
  return {make_tensor_map(product.weights, weight_rows, k, k, panel_rows, DType::kF8E4M3),
          make_tensor_map(input.values, input.rows, product.in_cols(), product.in_cols(),
                          std::min(input_rows, kConsumerRows), DType::kF8E4M3),
          make_tensor_map(product.out, rows, product.n, product.n, kWarpRows), input};
}

auto* kernel_for(int panel_rows) {
  switch (panel_rows) {
    case 8:
      return fp8_gemm<8>;
    case 16:
      return fp8_gemm<16>;
    case 32:
      return fp8_gemm<32>;
    case 64:
      return fp8_gemm<64>;
    default:
      return fp8_gemm<kMaxPanelRows>;
  }
}

Plan make_plan(const GroupedGemm& gemm, const Shape& shape) {
  // Enough to keep memory busy. The first input queues behind any more.
  constexpr int kEarlyBytes = 32 << 10;
  Plan plan{list_of(gemm, shape), shape.halved};
  const int64_t halves = gemm.gated() ? 2 : 1;
  const int most_rows = std::max(plan.list.dense_tile_rows, gemm.max_places);
  const int input_rows = most_rows > kConsumerRows ? kHopperFp8TileRows : round_up(most_rows, 8);
  if (gemm.dense_rows > 0) {
    plan.dense = operands_of(gemm.dense, gemm.dense_rows, halves * gemm.dense.n, shape.panel_rows,
                             input_rows, gemm.dense_rows);
  }
  if (gemm.max_tiles > 0) {
    plan.routed = operands_of(gemm.routed, gemm.max_places, halves * gemm.experts * gemm.routed.n,
                              shape.panel_rows, input_rows, gemm.tokens);
    plan.gathers = gemm.routed.rounded != nullptr;
  }
  plan.readahead = Readahead::of(gemm);
  plan.input_bytes = input_rows * kTileRowBytes;
  plan.stage_bytes = plan.input_bytes + 2 * shape.panel_rows * kTileRowBytes;
  static_assert(!has_store_buffers(kMaxHalvedPanelRows));
  if (has_store_buffers(shape.panel_rows)) plan.store_buffer_bytes = 2 * sizeof(StoreBuffer);
  if (shape.halved) plan.store_buffer_bytes = kWarpSize * shape.panel_rows * sizeof(float);
  plan.stages = std::min<int>(
      kMaxStages, (kMostSharedBytes - sizeof(int) - kConsumerWarps * plan.store_buffer_bytes) /
                      (plan.stage_bytes + sizeof(TileHeader)));
  plan.early_steps = std::min(plan.stages, kEarlyBytes / (2 * shape.panel_rows * kTileRowBytes));
  return plan;
}

// Whether neighbouring tiles are likely to share their weights. Unpaired, those are bound by L2.
bool pairs_well(const WorkList& list) {
  const GroupedGemm& gemm = list.gemm;
  if (gemm.max_tiles == 0) return list.dense_tiles > 1;
  return gemm.max_places / gemm.experts > kHopperFp8TileRows;
}

// The input has been rounded.
void launch_product(const Context& context, const Shape& shape, const Plan& plan) {
  const int items = plan.list.max_items();
  const bool paired = shape.panel_rows == kMaxPanelRows && pairs_well(plan.list);
  int blocks = shape.halved ? 2 * items : std::min(context.multiprocessors, items);
  if (paired) blocks = 2 * std::min<int>(context.multiprocessors / 2, ceil_div(items, 2));
  const int shared_bytes = plan.stages * (plan.stage_bytes + sizeof(TileHeader)) +
                           kConsumerWarps * plan.store_buffer_bytes + sizeof(int);
  launch(context, paired ? fp8_gemm<kMaxPanelRows, true> : kernel_for(shape.panel_rows),
         {dim3(blocks), dim3(kThreads), shared_bytes, paired || shape.halved ? 2 : 1}, plan,
         context.stamp);
}

}  // namespace
}  // namespace fp8

void run_hopper_fp8(const Context& context, const GroupedGemm& gemm) {
  quantise_inputs(context, gemm);
  const fp8::Shape shape = fp8::choose_shape(gemm, context);
  fp8::launch_product(context, shape, fp8::make_plan(gemm, shape));
}

void run_hopper_fp8_mlp(const Context& context, const GroupedGemm& gate_up,
                        const GroupedGemm& down) {
  using namespace fp8;
  const Shape first = choose_shape(gate_up, context);
  const Shape second = choose_shape(down, context);
  Plan first_plan = make_plan(gate_up, first);
  const Plan second_plan = make_plan(down, second);
  const bool fused = first.panel_rows == kScaleCols;
  if (fused) {
    first_plan.dense.rounded_output = second_plan.dense.quantised;
    first_plan.routed.rounded_output = second_plan.routed.quantised;
  }
  quantise_inputs(context, gate_up);
  launch_product(context, first, first_plan);
  if (!fused) quantise_inputs(context, down);
  launch_product(context, second, second_plan);
}

}  // namespace lockstep::cuda
