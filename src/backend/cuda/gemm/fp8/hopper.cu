#include <algorithm>

#include "backend/cuda/gemm/fp8/fetch.cuh"
#include "backend/cuda/gemm/fp8/multiply.cuh"
#include "backend/cuda/launch.cuh"

namespace lockstep::cuda {
namespace fp8 {
namespace {

// Blocks are persistent, and take items in turn.
template <int kPanelRows, bool kPaired>
__device__ __forceinline__ void run_block([[maybe_unused]] const Plan& plan,
                                          [[maybe_unused]] Stamp stamp) {
#if LOCKSTEP_HOPPER
  const Ring ring(plan, threadIdx.x);
  if (threadIdx.x < plan.stages) {
    ring.header().full.init(1 + kWarpSize);
    ring.header().empty.init(kPaired ? 2 * kConsumerWarps : kConsumerWarps);
    fence_async_proxy();
  }
  if (threadIdx.x == kWarpSize && plan.list.dense_items > 0) prefetch_map(plan.dense.input);
  kPaired ? sync_cluster() : __syncthreads();
  const int warp = uniform(threadIdx.x / kWarpSize);
  const bool fetches = warp < kProducerWarps;
  const int early_steps = fetches && !kPaired ? fetch_early<kPanelRows>(plan, warp) : 0;
  enter_op(stamp);
  if (fetches) {
    if constexpr (kPanelRows == kMaxPanelRows) shrink_registers<40>();
    produce<kPanelRows, kPaired>(plan, warp, early_steps);
  } else {
    if constexpr (kPanelRows == kMaxPanelRows) grow_registers<232>();
    consume<kPanelRows, kPaired>(plan);
  }
  // The other block may still arrive at this one's barriers.
  if (kPaired) sync_cluster();
#else
  __trap();
#endif
}

template <int kPanelRows>
__global__ __launch_bounds__(kThreads, 1) void fp8_gemm(const __grid_constant__ Plan plan,
                                                        Stamp stamp) {
  run_block<kPanelRows, false>(plan, stamp);
}

// Where two blocks need the same weights, each fetches one panel for both.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
__cluster_dims__(2)
#endif
    __global__
    __launch_bounds__(kThreads, 1) void paired_fp8_gemm(const __grid_constant__ Plan plan,
                                                        Stamp stamp) {
  run_block<kMaxPanelRows, true>(plan, stamp);
}

struct Shape {
  int tile_rows;  // Of the dense product.
  int panel_rows;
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
Shape choose_shape(const GroupedGemm& gemm, int multiprocessors) {
  constexpr int kStepCost = 48;  // What a step takes beside its fetching, in rows.
  int tallest = kMaxPanelRows;
  if (gemm.dense_rows > 0) tallest = tallest_panel(gemm.dense, gemm.gated());
  int routed_tiles = 0;  // A guess: only the device knows.
  int routed_rows = 0;
  if (gemm.max_tiles > 0) {
    tallest = std::min(tallest, tallest_panel(gemm.routed, true));
    routed_tiles = std::max<int>(std::min(gemm.experts, gemm.max_places),
                                 ceil_div(gemm.tokens, kHopperFp8TileRows));
    routed_rows = std::min(kHopperFp8TileRows, gemm.max_places / routed_tiles);
  }
  Shape best{};
  int64_t least = INT64_MAX;
  for (const int tile_rows : {kHopperFp8TileRows, kConsumerRows}) {
    for (int panel_rows = tallest; panel_rows >= 8; panel_rows /= 2) {
      const WorkList list = list_of(gemm, {tile_rows, panel_rows});
      const int64_t items = list.dense_items + routed_tiles * list.items_per_tile;
      const int64_t cost =
          ceil_div(items, multiprocessors) *
          (2 * panel_rows + std::max(list.dense_tile_rows, routed_rows) + kStepCost);
      if (cost >= least) continue;
      least = cost;
      best = {tile_rows, panel_rows};
    }
  }
  return best;
}

Operands operands_of(const Product& product, int rows, int64_t weight_rows, int panel_rows,
                     int input_rows) {
  const Quantised input = quantised_input(product, rows);
  const int k = product.k;
  return {make_tensor_map(product.weights, weight_rows, k, k, panel_rows, DType::kF8E4M3),
          make_tensor_map(input.values, rows, k, k, std::min(input_rows, kConsumerRows),
                          DType::kF8E4M3),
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
  Plan plan{list_of(gemm, shape)};
  const int64_t halves = gemm.gated() ? 2 : 1;
  const int most_rows = std::max(plan.list.dense_tile_rows, gemm.max_places);
  const int input_rows = most_rows > kConsumerRows ? kHopperFp8TileRows : round_up(most_rows, 8);
  if (gemm.dense_rows > 0) {
    plan.dense = operands_of(gemm.dense, gemm.dense_rows, halves * gemm.dense.n, shape.panel_rows,
                             input_rows);
  }
  if (gemm.max_tiles > 0) {
    plan.routed = operands_of(gemm.routed, gemm.max_places, halves * gemm.experts * gemm.routed.n,
                              shape.panel_rows, input_rows);
  }
  plan.input_bytes = input_rows * kTileRowBytes;
  plan.stage_bytes = plan.input_bytes + 2 * shape.panel_rows * kTileRowBytes;
  plan.outbox_bytes = has_outboxes(shape.panel_rows) ? 2 * kConsumerWarps * sizeof(Outbox) : 0;
  plan.stages = std::min<int>(
      kMaxStages, (kMostSharedBytes - plan.outbox_bytes) / (plan.stage_bytes + sizeof(Header)));
  return plan;
}

// Whether neighbouring tiles are likely to share their weights.
bool pairs_well(const WorkList& list) {
  const GroupedGemm& gemm = list.gemm;
  if (gemm.max_tiles == 0) return list.dense_tiles > 1;
  return gemm.max_places / gemm.experts > 3 * kHopperFp8TileRows / 2;
}

}  // namespace
}  // namespace fp8

void run_hopper_fp8(const Context& context, const GroupedGemm& gemm) {
  using namespace fp8;
  quantise_inputs(context, gemm);
  const Shape shape = choose_shape(gemm, context.multiprocessors);
  const Plan plan = make_plan(gemm, shape);
  const int items = plan.list.max_items();
  const bool paired = shape.panel_rows == kMaxPanelRows && pairs_well(plan.list);
  const int blocks = paired ? 2 * std::min<int>(context.multiprocessors / 2, ceil_div(items, 2))
                            : std::min(context.multiprocessors, items);
  const int shared_bytes = plan.stages * (plan.stage_bytes + sizeof(Header)) + plan.outbox_bytes;
  launch(context, paired ? paired_fp8_gemm : kernel_for(shape.panel_rows),
         {dim3(blocks), dim3(kThreads), shared_bytes}, plan, context.stamp);
}

}  // namespace lockstep::cuda
