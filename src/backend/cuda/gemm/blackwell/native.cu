#include "backend/cuda/gemm/blackwell/native.h"

#include <algorithm>

#include "backend/cuda/gemm/blackwell/operands.cuh"

// All that surrounds the library's FP4 product. These kernels run on any GPU, and memory bounds
// them.
//
//   describe_groups   turns each matrix that has rows into groups with one tensor scale each;
//   round_inputs      gathers the rows and rounds them to NVFP4, with their scales in tiles;
//   restore_weights   copies weights out of the layout of four_bit/codes.cuh, which the kernels for
//                     few rows need, into the library's. Experts take turns in a bounded room;
//   gate_sums         finishes a gated product.
//
// A matrix's slot is the index of its Tile. A block of the second or last kernel takes a band of
// kFp4TileRows rows of one slot, and kBlockCols of their columns.
namespace lockstep::cuda {
namespace {

using namespace blackwell;

constexpr int kThreads = 256;
constexpr int kBlockCols = 256;

struct NativePlan {
  WorkList list;
  Product product;
  int slots;
  int slots_at_once;  // As many as the room holds, or as give every multiprocessor one.
  int height;         // Of a matrix.
  int part_rows;      // Those that are known to share a tensor scale.
  int parts;

  Fp4Group* groups;      // [slots, parts]
  float* input_factors;  // [slots]: the input's tensor scale.
  uint8_t* input_codes;
  uint8_t* input_scales;
  uint8_t* weight_codes;
  uint8_t* weight_scales;
  uint16_t* sums;  // [rows, height]; the product's output, unless it is gated.

  constexpr int row_scales() const { return product.k / kGroupCols; }
  constexpr int padded_height() const { return round_up(height, kFp4TileRows); }

  __device__ Tile tile(int slot) const {
    return list.gemm.max_tiles > 0 ? list.gemm.tiles[slot] : Tile{.rows = list.gemm.dense_rows};
  }

  // Each slot's scales begin with a band of their own. This leaves gaps, but needs no running sum.
  static __device__ int first_band(const Tile& tile, int slot) {
    return tile.first_row / kFp4TileRows + slot;
  }

  __device__ int64_t input_codes_at(int row) const { return int64_t{row} * product.k / 2; }
  __device__ int64_t input_scales_at(int band) const {
    return int64_t{band} * kFp4TileRows * row_scales();
  }
  __device__ int64_t weight_codes_at(int slot, int row) const {
    return (int64_t{slot % slots_at_once} * height + row) * product.k / 2;
  }
  __device__ int64_t weight_scales_at(int slot, int row, int scale) const {
    return tiled_place(int64_t{slot % slots_at_once} * padded_height() + row, scale, row_scales());
  }
};

struct Band {
  int slot;
  int first_row;
  int rows;  // 0 in a gap.
};

// That of blockIdx.x. The whole block calls it.
__device__ Band find_band(const NativePlan& plan) {
  __shared__ Band found;
  if (threadIdx.x == 0) found = {};
  __syncthreads();
  for (int slot = threadIdx.x; slot < plan.slots; slot += kThreads) {
    const Tile tile = plan.tile(slot);
    const int before = (static_cast<int>(blockIdx.x) - plan.first_band(tile, slot)) * kFp4TileRows;
    if (before < 0 || before >= tile.rows) continue;
    found = {slot, tile.first_row + before, min(kFp4TileRows, tile.rows - before)};
  }
  __syncthreads();
  return found;
}

// A warp takes a slot. Consecutive parts with one scale become one group, and the others stay
// empty.
__global__ __launch_bounds__(kWarpSize) void describe_groups(
    const __grid_constant__ NativePlan plan, Stamp stamp) {
  enter_op(stamp);
  const int slot = blockIdx.x;
  const Tile tile = plan.tile(slot);
  const auto scales_of = [&](int part) {
    return plan.product.scales.of_row(tile.expert * plan.height + part * plan.part_rows);
  };
  // Fused matrices share their input. The largest of its scales clips what the others would.
  float input_factor = 0;
  for (int part = lane(); part < plan.parts; part += kWarpSize) {
    input_factor = fmaxf(input_factor, scales_of(part)[1]);
  }
  input_factor = warp_max(input_factor);
  if (lane() == 0) plan.input_factors[slot] = input_factor;
  for (int part = lane(); part < plan.parts; part += kWarpSize) {
    const float scale = *scales_of(part);
    const bool begins = part == 0 || *scales_of(part - 1) != scale;
    int end = part + 1;
    while (begins && end < plan.parts && *scales_of(end) == scale) ++end;
    const int first = part * plan.part_rows;
    plan.groups[slot * plan.parts + part] = {
        .in = {plan.input_codes + plan.input_codes_at(tile.first_row),
               plan.input_scales + plan.input_scales_at(plan.first_band(tile, slot))},
        .weights = {plan.weight_codes + plan.weight_codes_at(slot, first),
                    plan.weight_scales + plan.weight_scales_at(slot, first, 0)},
        .out = plan.sums + int64_t{tile.first_row} * plan.height + first,
        .rows = begins ? tile.rows : 0,
        .n = min(end * plan.part_rows, plan.height) - first,
        .k = plan.product.k,
        .out_stride = plan.height,
        .factor = scale * input_factor};
  }
}

// A thread takes a group. A band's scales past its rows are not written: they reach no output.
__global__ __launch_bounds__(kThreads) void round_inputs(const __grid_constant__ NativePlan plan,
                                                         Stamp stamp) {
  constexpr int kRowThreads = kBlockCols / kGroupCols;
  enter_op(stamp);
  const Band band = find_band(plan);
  const int group = blockIdx.y * kRowThreads + threadIdx.x % kRowThreads;
  if (group >= plan.row_scales()) return;
  const float factor = plan.input_factors[band.slot];
  const WorkItem work{.first_row = band.first_row, .routed = plan.list.gemm.max_tiles > 0};
  uint8_t* scales = plan.input_scales + plan.input_scales_at(blockIdx.x);
  for (int row = threadIdx.x / kRowThreads; row < band.rows; row += kThreads / kRowThreads) {
    const bf16* values = static_cast<const bf16*>(plan.product.in) +
                         int64_t{plan.list.source_row(work, row)} * plan.product.k;
    const RoundedGroup rounded =
        round_to_nvfp4(reinterpret_cast<const uint4*>(values + group * kGroupCols), factor);
    reinterpret_cast<uint2*>(plan.input_codes + plan.input_codes_at(band.first_row + row))[group] =
        rounded.codes;
    scales[tiled_place(row, group, plan.row_scales())] = rounded.scale;
  }
}

// A thread takes kFp4TileCols columns of a row, and its neighbours those of the next kBandRows.
__global__ __launch_bounds__(kThreads) void restore_weights(const __grid_constant__ NativePlan plan,
                                                            int first_slot, Stamp stamp) {
  constexpr int kRuns = kFp4TileCols / four_bit::kRunCols;
  enter_op(stamp);
  const Product& product = plan.product;
  const int slot = first_slot + blockIdx.y;
  const Tile tile = plan.tile(slot);
  const int row_runs = product.k / four_bit::kRunCols;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int first_run = index / kBandRows * kRuns % row_runs;
  const int row = index / kBandRows * kRuns / row_runs * kBandRows + index % kBandRows;
  if (tile.rows == 0 || row >= plan.height) return;
  const int weight_row = tile.expert * plan.height + row;
  uint4 codes[kRuns];
  uint32_t scales = 0;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const int run = first_run + i;
    codes[i] = __ldg(static_cast<const uint4*>(product.weights) +
                     place_of_run(weight_row, run, row_runs, band_shift_of(kBandRows)));
    const uint32_t place = product.groups.place(weight_row, run, product.k);
    scales |= uint32_t{__ldg(static_cast<const uint16_t*>(product.groups.values) + place)}
              << 16 * i;
  }
  auto* runs = reinterpret_cast<uint4*>(plan.weight_codes + plan.weight_codes_at(slot, row));
#pragma unroll
  for (int i = 0; i < kRuns; ++i) runs[first_run + i] = restore_run(codes[i]);
  const int64_t place =
      plan.weight_scales_at(slot, row, first_run * four_bit::kRunCols / kGroupCols);
  *reinterpret_cast<uint32_t*>(plan.weight_scales + place) = scales;
}

// A thread takes eight columns.
__global__ __launch_bounds__(kThreads) void gate_sums(const __grid_constant__ NativePlan plan,
                                                      Stamp stamp) {
  constexpr int kRowThreads = kBlockCols / 8;
  enter_op(stamp);
  const Band band = find_band(plan);
  const int pieces = plan.product.n / 8;
  const int piece = blockIdx.y * kRowThreads + threadIdx.x % kRowThreads;
  if (piece >= pieces) return;
  const WorkItem work{.routed = plan.list.gemm.max_tiles > 0};
  for (int row = threadIdx.x / kRowThreads; row < band.rows; row += kThreads / kRowThreads) {
    const int64_t first = int64_t{band.first_row + row} * pieces;
    const uint4* sums = reinterpret_cast<const uint4*>(plan.sums) + 2 * first + piece;
    float gates[8];
    float ups[8];
    unpack_bf16(sums[0], gates);
    unpack_bf16(sums[pieces], ups);
#pragma unroll
    for (int i = 0; i < 8; ++i) gates[i] = plan.list.gate(work, gates[i], ups[i]);
    static_cast<uint4*>(plan.product.out)[first + piece] = pack_bf16(gates);
  }
}

Fp4Shape shape_of(const GroupedGemm& gemm) {
  const Product& product = gemm.any_product();
  return {.rows = gemm.max_tiles > 0 ? gemm.max_places : gemm.dense_rows,
          .matrices = std::max(gemm.max_tiles, 1),
          .height = product.n * (gemm.gated() ? 2 : 1),
          .cols = product.k,
          .gated = gemm.gated()};
}

NativePlan plan_of(const Context& context, const GroupedGemm& gemm, const Fp4Shape& shape) {
  const Product& product = gemm.any_product();
  const Fp4Scratch scratch(shape);
  if (scratch.end > std::ssize(context.native_fp4.scratch)) {
    check(cudaErrorMemoryAllocation, "an FP4 product has outgrown the account of memory");
  }
  auto* base = reinterpret_cast<uint8_t*>(context.native_fp4.scratch.data());
  const int part_rows = gemm.max_tiles > 0 ? product.n : kFp4TileRows;
  return {.list = {gemm, kFp4TileRows, kBlockCols},
          .product = product,
          .slots = static_cast<int>(shape.matrices),
          .slots_at_once = std::min<int>(shape.restored_at_once(), context.multiprocessors),
          .height = static_cast<int>(shape.height),
          .part_rows = part_rows,
          .parts = static_cast<int>(ceil_div(shape.height, part_rows)),
          .groups = reinterpret_cast<Fp4Group*>(base + scratch.groups),
          .input_factors = reinterpret_cast<float*>(base + scratch.input_factors),
          .input_codes = base + scratch.input_codes,
          .input_scales = base + scratch.input_scales,
          .weight_codes = base + scratch.weight_codes,
          .weight_scales = base + scratch.weight_scales,
          .sums = static_cast<uint16_t*>(gemm.gated() ? base + scratch.sums : product.out)};
}

}  // namespace

void run_native_fp4(const Context& context, const GroupedGemm& gemm) {
  const Fp4Shape shape = shape_of(gemm);
  const NativePlan plan = plan_of(context, gemm, shape);
  const auto over_bands = [&](int cols) {
    return LaunchDims{dim3(shape.input_bands(), ceil_div(cols, kBlockCols)), dim3(kThreads)};
  };
  launch(context, describe_groups, {dim3(plan.slots), dim3(kWarpSize)}, plan, context.stamp);
  launch(context, round_inputs, over_bands(plan.product.k), plan, context.stamp);
  const int64_t blocks = ceil_div(shape.height * (shape.cols / kFp4TileCols), kThreads);
  for (int first = 0; first < plan.slots; first += plan.slots_at_once) {
    const int slots = std::min(plan.slots_at_once, plan.slots - first);
    launch(context, restore_weights, {dim3(blocks, slots), dim3(kThreads)}, plan, first,
           context.stamp);
    context.native_fp4.kernel->multiply({.groups = plan.groups + first * plan.parts,
                                         .count = slots * plan.parts,
                                         .workspace = {context.workspace.memory, Workspace::kBytes},
                                         .stream = context.stream,
                                         .multiprocessors = context.multiprocessors});
  }
  if (gemm.gated()) launch(context, gate_sums, over_bands(plan.product.n), plan, context.stamp);
}

}  // namespace lockstep::cuda
