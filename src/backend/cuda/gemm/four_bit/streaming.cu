#include <algorithm>

#include "backend/cuda/gemm/four_bit/slab.cuh"
#include "backend/cuda/gemm/warp_totals.cuh"
#include "backend/cuda/prefetch.cuh"

// Products of few rows and four-bit weights.
//   Tiles: 32 weight rows (gated: 16 of gate and 16 of up) by up to 8 rows of input, in a ring of
//          up to four slabs (slab.cuh).
//   Warps: up to 16 take a span of each slab, and add up in a fixed order. The first also fetches.
//   Bound: latency, and issuing instructions, of which a weight takes about two.
namespace lockstep::cuda {
namespace four_bit {
namespace {

constexpr int kMostStages = 4;

struct Plan {
  WorkList list;
  int slabs = 0;             // Of an item.
  int stages = 0;            // Each warp's SpanInputs follow them in shared memory.
  int most_rows = 0;         // Of a tile.
  int idle_nanoseconds = 0;  // For which a block without work keeps its place.
};

// What this thread's column of the output lacks, for store_totals().
template <class Codes, bool kGated>
__device__ float2 factors_of(const Product& product, const WorkItem& work) {
  const int col =
      min(threadIdx.x % (kGated ? kBandRows : kSlabRows), product.n - work.first_col - 1);
  const int row = work.weight_row + col;
  return {Codes::row_factor(product.scales.of_row(row)),
          Codes::row_factor(product.scales.of_row(row + (kGated ? product.n : 0)))};
}

// An edge that leaves no second band repeats the first.
template <bool kGated>
__device__ BandPair bands_of(const Product& product, const WorkItem& work) {
  const int rows = product.n - work.first_col;
  const int on = kGated ? product.n : rows > kBandRows ? kBandRows : 0;
  return {{work.weight_row, work.weight_row + on}, {rows, kGated ? rows : rows - on}};
}

template <class Codes, bool kGated>
__global__ __launch_bounds__(kMostSlabWarps* kWarpSize,
                             2) void four_bit_streaming(const __grid_constant__ Plan plan,
                                                        Stamp stamp) {
  extern __shared__ __align__(128) std::byte memory[];
  __shared__ Barrier full[kMostStages];
  const WorkList& list = plan.list;
  if (!kGated) let_next_kernel_start();
  open_barriers(full, 1);
  LateEntry entry{stamp};
  if (kGated && list.needs_routing() && blockIdx.x >= list.dense_items) entry.enter();
  if (entry.entered) write_stamp(stamp, list.dense_items);  // Block 0 may never enter.
  const WorkItem work = list[blockIdx.x];
  if (work.rows == 0) {
    entry.enter();
    if (plan.idle_nanoseconds > 0) __nanosleep(plan.idle_nanoseconds);
    return;
  }
  const int row = list.source_row(work, min(lane() / 4, work.rows - 1));
  const Product& product = list.product_of(work);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  const int warps = blockDim.x / kWarpSize;
  const auto slab_at = [&](int stage) {
    return Slab<Codes>(memory + stage * Slab<Codes>::bytes(warps), warps);
  };
  const auto request = [&](int slab, int stage) {
    slab_at(stage).request(product, bands_of<kGated>(product, work), slab * warps, full[stage]);
  };
  const SpanInputs inputs(
      memory + Slab<Codes>::bytes(plan.stages * warps) + warp * SpanInputs::bytes(plan.most_rows),
      plan.most_rows);
  const auto request_input = [&](int slab) {
    inputs.request(slab % 2, product, slab < plan.slabs ? work.rows : 0, row, slab * warps + warp);
  };
#pragma unroll 1
  for (int slab = 0; warp == 0 && slab < plan.stages; ++slab) request(slab, slab);
  if (std::is_same_v<Codes, Nvfp4> && warp < 2) {
    prefetch_line(product.scales.of_row(work.weight_row + (kGated ? warp * product.n : 0)));
  }
  // A shared expert that need not wait is nearly done when the routed blocks begin.
  if (work.routed || !list.gemm.dense_input_ready) entry.enter();

  SpanSums sums = {};
  request_input(0);
  StageCursor cursor;
#pragma unroll 1
  for (int slab = 0; slab < plan.slabs; ++slab, cursor.advance(plan.stages)) {
    request_input(slab + 1);
    full[cursor.stage].wait(cursor.parity);
    const uint4* input = inputs.take(slab % 2, work.rows);
    slab_at(cursor.stage).multiply(product, slab * warps, warp, input, sums);
    if (slab + plan.stages >= plan.slabs) continue;
    __syncthreads();
    if (warp == 0) request(slab + plan.stages, cursor.stage);
  }
  const float2 factors = factors_of<Codes, kGated>(product, work);
  __syncthreads();  // The sums take the place of the slabs.
  store_totals<kMostSlabWarps, kGated>(sums, reinterpret_cast<WarpSums<kSlabRows>*>(memory), list,
                                       work, 0, factors);
}

int choose_warps(const Context& context, const WorkList& list, int64_t spans) {
  // Where there is work for all the warps that fit, each should have several spans.
  const int64_t room = (list.gemm.gated() ? 2 : 1) * kMostSlabWarps * context.multiprocessors;
  int64_t most = kMostSlabWarps;
  if (!context.program.deterministic) {
    most = std::clamp(std::max(room / list.max_items(), spans / 4), int64_t{1}, most);
  }
  return static_cast<int>(ceil_div(spans, ceil_div(spans, most)));
}

template <class Codes>
void launch_streaming(const Context& context, const GroupedGemm& gemm) {
  static_assert(sizeof(WarpSums<kSlabRows>) <= Slab<Codes>::bytes(1));
  constexpr int kMostCrowd = 4;
  Plan plan{{gemm, kStreamingTileRows, gemm.gated() ? kBandRows : kSlabRows}};
  const int items = plan.list.max_items();
  const int64_t spans = ceil_div(gemm.any_product().k, kSpanCols);
  const int warps = choose_warps(context, plan.list, spans);
  const int waiting = items - (gemm.dense_input_ready ? plan.list.dense_items : 0);
  const auto crowd = static_cast<int>(ceil_div(waiting, context.multiprocessors));
  plan.slabs = static_cast<int>(ceil_div(spans, warps));
  plan.most_rows = std::min(kStreamingTileRows, std::max(gemm.dense_rows, gemm.tokens));
  const int input_bytes = SpanInputs::bytes(plan.most_rows);
  // A lone block leaves half for the next kernel.
  const int room = (220 << 10) / std::max(crowd, 2) / warps - input_bytes;
  plan.stages = std::min(plan.slabs, std::clamp(room / Slab<Codes>::bytes(1), 2, kMostStages));
  LaunchDims dims{dim3(items), dim3(warps * kWarpSize),
                  warps * (Slab<Codes>::bytes(plan.stages) + input_bytes)};
  if (context.generation >= kHopper && crowd <= kMostCrowd) limit_crowding(dims, crowd);
  // The blocks of the experts' second product should find equal room on every multiprocessor.
  if (context.generation >= kHopper && crowd == 1 && gemm.gated() && gemm.max_tiles > 0) {
    dims.grid.x = std::max(items, context.multiprocessors);
    plan.idle_nanoseconds = 3000;
  }
  launch(context, gemm.gated() ? four_bit_streaming<Codes, true> : four_bit_streaming<Codes, false>,
         dims, plan, context.stamp);
}

}  // namespace
}  // namespace four_bit

void run_four_bit_streaming(const Context& context, const GroupedGemm& gemm) {
  four_bit::visit_codes(gemm.format(), [&]<class Codes>(Codes /*format*/) {
    four_bit::launch_streaming<Codes>(context, gemm);
  });
}

}  // namespace lockstep::cuda
