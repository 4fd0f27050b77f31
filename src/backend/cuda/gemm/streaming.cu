#include "backend/cuda/gemm/streaming.cuh"

// Launches the product of streaming.cuh by itself.
namespace lockstep::cuda {
namespace streaming {
namespace {

template <class Operand, bool kGated>
__global__ __launch_bounds__(kMaxWarps* kWarpSize,
                             kWarpsPerMultiprocessor /
                                 kMaxWarps) void streaming_gemm(const __grid_constant__ Plan plan,
                                                                Stamp stamp) {
  extern __shared__ __align__(128) Chunk ring[];
  run_block<Operand, kGated>(plan, ring, stamp);
}

WorkList list_of(const GroupedGemm& gemm) {
  return {gemm, kStreamingTileRows, gemm.gated() ? kChunkRows / 2 : kChunkRows};
}

int chunk_cols(const GroupedGemm& gemm) {
  return is_regular_fp8(gemm.format()) ? kChunkRowBytes : kChunkRowBytes / 2;
}

// Blocks of fewer warps keep more bytes in flight where rows are short, and may all fit at once
// where a few would otherwise be left for the end.
int choose_warps(const Context& context, const GroupedGemm& gemm) {
  const int room = kWarpsPerMultiprocessor * context.multiprocessors;
  const int items = list_of(gemm).max_items() * gemm.parts;
  // Widening FP8 makes a block last longer, so a few rounds of blocks end sooner with more warps.
  const bool few_rounds =
      is_regular_fp8(gemm.format()) && gemm.gated() && items <= 4 * room / kMaxWarps;
  if (few_rounds || context.program.deterministic) return kMaxWarps;
  // Most blocks are routed ones, if there are any.
  const int chunks = ceil_div(ceil_div(gemm.any_product().k, chunk_cols(gemm)), gemm.parts);
  int warps = kMaxWarps;
  if (items > room / warps && items <= 2 * room / warps) warps /= 2;
  while (warps > 2 && items > room / warps && chunks <= warps / 2 * kDepth) warps /= 2;
  return warps;
}

}  // namespace

Plan make_plan(const Context& context, const GroupedGemm& gemm, int warps) {
  const WorkList list = list_of(gemm);
  const int k = std::max(gemm.dense_rows > 0 ? gemm.dense.k : 0, gemm.routed.k);
  const int chunks = ceil_div(ceil_div(k, chunk_cols(gemm)), gemm.parts);
  const int resident = kWarpsPerMultiprocessor * context.multiprocessors / warps;
  // The experts' second product follows a kernel that keeps memory busy to its end.
  const bool waits = context.generation >= kHopper && (gemm.gated() || gemm.max_tiles == 0);
  const int early = waits ? std::min(list.dense_items, resident) : 0;
  const int pace = early * gemm.parts * static_cast<int>(sizeof(Chunk)) / kMemoryBytesPerCycle;
  return {.list = list,
          .overlap = {resident, context.multiprocessors, early, pace},
          .part_cols = chunks * chunk_cols(gemm),
          .ring_bytes = std::min(chunks, kDepth * warps) * static_cast<int>(sizeof(Chunk))};
}

}  // namespace streaming

void run_streaming(const Context& context, const GroupedGemm& gemm) {
  using namespace streaming;
  const int warps = choose_warps(context, gemm);
  const Plan plan = make_plan(context, gemm, warps);
  auto* kernel =
      gemm.gated() ? streaming_gemm<Bf16Operand, true> : streaming_gemm<Bf16Operand, false>;
  if (is_regular_fp8(gemm.format())) {
    kernel = gemm.gated() ? streaming_gemm<Fp8Operand, true> : streaming_gemm<Fp8Operand, false>;
  }
  launch(context, kernel,
         {dim3(plan.list.max_items(), gemm.parts), dim3(warps * kWarpSize), plan.ring_bytes}, plan,
         context.stamp);
}

}  // namespace lockstep::cuda
