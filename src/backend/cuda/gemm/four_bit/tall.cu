#include <algorithm>

#include "backend/cuda/gemm/four_bit/fetch.cuh"
#include "backend/cuda/gemm/four_bit/multiply.cuh"
#include "backend/cuda/gemm/four_bit/round_input.h"

// Products with four-bit weights, in persistent blocks. The codes are widened in registers, as the
// left operand of the tensor cores: to bfloat16, or to FP8 where the input may be rounded too.
//   Tiles: 256 weight rows by up to 64 rows of input in steps of 256 columns, or by up to 128 in
//          steps of 128. Some are cut along k, so that all blocks have the same work (shares.cuh).
//   Warps: four fill the stages (fetch.cuh). Sixteen multiply, or for the tallest tiles eight
//          (multiply.cuh).
//   Bound: memory up to about 16 rows of input. Beyond that, the time of widening and that of the
//          tensor cores nearly add up, however finely they are interleaved.
namespace lockstep::cuda {
namespace four_bit {
namespace {

constexpr int kProducerWarps = 4;

template <class Shape>
constexpr int kThreads = (kProducerWarps + Shape::kWarps) * kWarpSize;

// These follow the stages, and then comes one flag.
template <class Shape>
constexpr int kTableBytes = Shape::kFp8 ? sizeof(MagnitudeTables) : 0;

template <class Shape>
__global__ __launch_bounds__(kThreads<Shape>,
                             1) void four_bit_tall(const __grid_constant__ Plan plan, Stamp stamp) {
  if constexpr (!LOCKSTEP_HOPPER && (Shape::kFp8 || !Shape::kLow)) {
    __trap();
  } else {
    if (!plan.list.gemm.gated()) let_next_kernel_start();
    if (const int offset = threadIdx.x * plan.stage_bytes; offset < plan.ring_bytes) {
      Stage<Shape>& stage = Ring<Shape>{plan, offset}.stage();
      stage.full.init(2);  // With the weights, and with the input.
      stage.gathered.init(kGatheringThreads);
      stage.empty.init(Shape::kWarps);
#if __CUDA_ARCH__ >= 900
      fence_async_proxy();
#endif
    }
    if (Shape::kFp8) tables_of(plan).fill();
    int& busy = *reinterpret_cast<int*>(memory + plan.ring_bytes + kTableBytes<Shape>);
    if (threadIdx.x == 0) busy = 0;
    __syncthreads();
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
    // In this order, ptxas puts the producers' code first, where a launch prefetches it.
    if (warp >= kProducerWarps) {
#if LOCKSTEP_HOPPER
      grow_registers<Shape::kLow ? 104 : 224>();
#endif
      Consumer<Shape> consumer(plan, warp - kProducerWarps);
      enter_op(stamp);
      consumer.run();
    } else {
#if LOCKSTEP_HOPPER
      shrink_registers<56>();
#endif
      Producer<Shape>(plan, warp, busy, stamp).run();
    }
  }
}

// For `matrices` of weights, and `rows` of input.
template <class Shape>
Maps maps_of(const Plan& plan, const Product& product, int64_t matrices, int rows) {
  const int64_t weight_rows = matrices * (plan.list.gemm.gated() ? 2 : 1) * product.n;
  // For values of so many bytes, each for 2^run_shift runs.
  const auto map_of = [&](const void* data, int bytes, int run_shift) {
    const auto band_bytes = [&](int cols) {
      return (cols / kRunCols >> run_shift) * kBandRows * bytes;
    };
    return make_byte_map(data, weight_rows / kBandRows, band_bytes(product.k),
                         kHalfRows / kBandRows, band_bytes(Shape::kStepCols));
  };
  Maps maps{map_of(product.weights, sizeof(uint4), 0),
            map_of(product.groups.values, sizeof(typename Shape::Scale), plan.run_shift)};
  if (kHasZeroPoints<typename Shape::Codes>)
    maps.zero_points = map_of(product.groups.zero_points, 1, plan.run_shift);
  if (!plan.gathers) {
    maps.input =
        make_tensor_map(Shape::kFp8 ? product.quantised : product.in, rows, product.k, product.k,
                        plan.box_rows, Shape::kFp8 ? DType::kF8E4M3 : DType::kBF16);
  }
  return maps;
}

template <class Shape>
void launch_tall(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  constexpr int kAmpereSharedBytes = 163 << 10;
  constexpr int kIdleCost = 56;  // Widening takes as long as multiplying by so many rows.
  constexpr int kSlots = slots_in_workspace(Shape::kWarps, Shape::kSlotBytes);
  constexpr int kOtherBytes = kTableBytes<Shape> + sizeof(int);
  const int panel_bytes = tile_rows * kTileRowBytes;
  const int stage_bytes = static_cast<int>(sizeof(Stage<Shape>)) + Shape::kPanels * panel_bytes;
  const int room = context.generation < kHopper ? kAmpereSharedBytes : kMostSharedBytes;
  const int stages = (room - kOtherBytes) / stage_bytes;
  // With fewer rows memory bounds a step, and cutting more items would only cost time.
  const bool uneven = gemm.mean_rows >= kFourBitRowUnit;
  const Product& any = gemm.any_product();
  Plan plan{.list = {gemm, tile_rows, gemm.gated() ? kHalfRows : kFourBitPanelRows},
            .workspace = context.workspace,
            .sharing = {context, static_cast<int>(ceil_div(any.k, Shape::kStepCols)),
                        /*least_steps=*/4 / Shape::kSpans,
                        context.program.deterministic ? 0 : kSlots, uneven ? kIdleCost : 0},
            .readahead = Readahead::of_bands(gemm),
            .most_in_flight = std::min(3, stages),
            .spans = static_cast<int>(ceil_div(any.k, kSpanCols)),
            .panel_bytes = panel_bytes,
            .box_rows = std::max(8, tile_rows / 4),
            .stage_bytes = stage_bytes,
            .ring_bytes = stages * stage_bytes,
            .run_shift = any.groups.run_shift,
            .step_groups = Shape::kStepRuns >> any.groups.run_shift,
            .gathers = Shape::kFp8 ? rounds_beside_grouping(context, gemm, tile_rows)
                                   : gemm.source_rows != nullptr || context.generation < kHopper,
            .input_scales = Shape::kFp8 ? rounded_scales(gemm) : nullptr};
  if (context.generation >= kHopper) {
    if (gemm.dense_rows > 0) plan.dense = maps_of<Shape>(plan, gemm.dense, 1, gemm.dense_rows);
    if (gemm.max_tiles > 0) {
      plan.routed = maps_of<Shape>(plan, gemm.routed, gemm.experts, gemm.max_places);
    }
  }
  launch(context, four_bit_tall<Shape>,
         {dim3(plan.sharing.blocks()), dim3(kThreads<Shape>), plan.ring_bytes + kOtherBytes}, plan,
         context.stamp);
}

template <class Codes, bool kFp8 = false>
void launch_lowest(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  if (tile_rows <= kFourBitLowTileRows) {
    return launch_tall<Shape<Codes, kFourBitLowTileRows, kFp8>>(context, gemm, tile_rows);
  }
  launch_tall<Shape<Codes, kFourBitTileRows, kFp8>>(context, gemm, tile_rows);
}

}  // namespace
}  // namespace four_bit

void run_four_bit_tall(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  using namespace four_bit;
  if (gemm.dense_rows == 0 && suits_fp8(context, gemm)) {
    round_input(context, gemm, tile_rows);
    GroupedGemm rounded = gemm;
    rounded.follows_gated = !rounds_beside_grouping(context, gemm, tile_rows);
    return launch_lowest<Mxfp4W4A8, true>(context, rounded, tile_rows);
  }
  visit_codes(gemm.format(), [&]<class Codes>(Codes /*format*/) {
    launch_lowest<Codes>(context, gemm, tile_rows);
  });
}

}  // namespace lockstep::cuda
