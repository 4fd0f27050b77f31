#include <algorithm>

#include "backend/cuda/gemm/four_bit/fetch.cuh"
#include "backend/cuda/gemm/four_bit/multiply.cuh"

// Products with four-bit weights, in persistent blocks. The codes are widened in registers, as the
// left operand of the tensor cores.
//   Tiles: 256 weight rows by up to 32, 64 or 128 rows of input, in 8, 6 or 4 stages of 128
//   columns.
//          Some are cut along k, so that all blocks have the same work (shares.cuh).
//   Warps: four fill the stages (fetch.cuh). Sixteen multiply, or for the tallest tiles eight
//          (multiply.cuh).
//   Bound: memory up to about 16 rows of input. Beyond that, the time of widening and that of the
//          tensor cores nearly add up, however finely they are interleaved.
namespace lockstep::cuda {
namespace {

using namespace four_bit;

constexpr int kProducerWarps = 4;

template <class Codes, int kTileRows>
constexpr int kThreads = (kProducerWarps + Consumer<Codes, kTileRows>::kWarps) * kWarpSize;

template <class Codes, int kTileRows>
__global__ __launch_bounds__(kThreads<Codes, kTileRows>,
                             1) void four_bit_tall(const __grid_constant__ Plan plan, Stamp stamp) {
  using Consumer = Consumer<Codes, kTileRows>;
  if (!plan.list.gemm.gated()) let_next_kernel_start();
  if (const int offset = threadIdx.x * plan.stage_bytes; offset < plan.ring_bytes) {
    Stage& stage = Ring{plan, offset}.stage();
    stage.full.init(2);  // With the weights, and with the input.
    stage.gathered.init(kGatheringThreads);
    stage.empty.init(Consumer::kWarps);
#if __CUDA_ARCH__ >= 900
    fence_async_proxy();
#endif
  }
  __syncthreads();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < kProducerWarps) {
#if LOCKSTEP_HOPPER
    if constexpr (Consumer::kSlices > 1) shrink_registers<56>();
#endif
    produce<Codes, kTileRows>(plan, warp, stamp);
  } else {
#if LOCKSTEP_HOPPER
    if constexpr (Consumer::kSlices > 1) grow_registers<224>();
#endif
    enter_op(stamp);
    Consumer(plan, warp - kProducerWarps).run();
  }
}

// For `matrices` of weights, and `rows` of input.
template <class Codes>
Maps maps_of(const Plan& plan, const Product& product, int64_t matrices, int rows) {
  const int64_t weight_rows = matrices * (plan.list.gemm.gated() ? 2 : 1) * product.n;
  const auto map_of_groups = [&](const void* data, int bytes) {
    const int64_t band_bytes = int64_t{product.groups.row_groups(product.k)} * kBandRows * bytes;
    return make_byte_map(data, weight_rows / kBandRows, band_bytes, kHalfRows / kBandRows,
                         plan.step_groups * kBandRows * bytes);
  };
  Maps maps{make_tensor_map(product.weights, weight_rows, product.k / 2, product.k / 2, kHalfRows,
                            DType::kF8E4M3, sizeof(Stage::codes[0])),
            map_of_groups(product.groups.values, sizeof(typename Codes::Scale))};
  if (plan.has_zero_points) maps.zero_points = map_of_groups(product.groups.zero_points, 1);
  if (!plan.gathers)
    maps.input = make_tensor_map(product.in, rows, product.k, product.k, plan.box_rows);
  return maps;
}

template <class Codes, int kTileRows>
void launch_tall(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  using Consumer = Consumer<Codes, kTileRows>;
  constexpr int kAmpereSharedBytes = 163 << 10;
  const int panel_bytes = tile_rows * kTileRowBytes;
  const int stage_bytes = static_cast<int>(sizeof(Stage)) + 2 * panel_bytes;
  constexpr int kSlots = slots_in_workspace(Consumer::kWarps, Consumer::kSlotBytes);
  const int room = context.generation < kHopper ? kAmpereSharedBytes : kMostSharedBytes;
  const Product& any = gemm.any_product();
  Plan plan{.list = {gemm, tile_rows, gemm.gated() ? kHalfRows : kFourBitPanelRows},
            .workspace = context.workspace,
            .slots = context.program.deterministic ? 0 : kSlots,
            .steps = static_cast<int>(ceil_div(any.k, kStepCols)),
            .panel_bytes = panel_bytes,
            .box_rows = tile_rows > kFourBitRowUnit ? kFourBitRowUnit : 8,
            .stage_bytes = stage_bytes,
            .ring_bytes = room / stage_bytes * stage_bytes,
            .run_shift = any.groups.run_shift,
            .step_groups = std::max(kStepRuns >> any.groups.run_shift, 1),
            .has_zero_points = any.groups.zero_points != nullptr,
            .gathers = gemm.source_rows != nullptr || context.generation < kHopper};
  if (context.generation >= kHopper) {
    if (gemm.dense_rows > 0) plan.dense = maps_of<Codes>(plan, gemm.dense, 1, gemm.dense_rows);
    if (gemm.max_tiles > 0) {
      plan.routed = maps_of<Codes>(plan, gemm.routed, gemm.experts, gemm.max_places);
    }
  }
  launch(context, four_bit_tall<Codes, kTileRows>,
         {dim3(context.multiprocessors), dim3(kThreads<Codes, kTileRows>), plan.ring_bytes}, plan,
         context.stamp);
}

}  // namespace

void run_four_bit_tall(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  const auto run = [&]<class Codes>(Codes /*format*/) {
    if (tile_rows <= kFourBitLowTileRows)
      return launch_tall<Codes, kFourBitLowTileRows>(context, gemm, tile_rows);
    launch_tall<Codes, kFourBitTileRows>(context, gemm, tile_rows);
  };
  if (gemm.format() == Format::kInt4) return run(Int4{});
  if (gemm.format() == Format::kMxfp4) return run(Mxfp4{});
  run(Nvfp4{});
}

}  // namespace lockstep::cuda
