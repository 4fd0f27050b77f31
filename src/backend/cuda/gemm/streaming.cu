#include <algorithm>

#include "backend/cuda/gemm/operands.cuh"
#include "backend/cuda/gemm/warp_totals.cuh"
#include "backend/cuda/gemm/work.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/prefetch.cuh"

// Matrix products for few rows, with mma.sync. FP8 weights are widened, and the input stays
// bfloat16.
//   Tiles: 16 rows of weights (gated: 8 of gate and 8 of up) by up to 8 rows of input, in chunks of
//          128 bytes of k.
//   Warps: two to eight split k, each with four chunks in flight, and add up in a fixed order.
//   Bound: reading the weights. So a block requests them before the previous kernel has finished
//          where it can, which keeps memory busy across the small kernels between two products.
namespace lockstep::cuda {
namespace {

constexpr int kMaxWarps = 8;
constexpr int kWarpsPerMultiprocessor = 24;
constexpr int kDepth = 4;  // Chunks that a warp has in flight.

static_assert(kStreamingDepth * sizeof(bf16) == kMaxWarps * kDepth * kChunkRowBytes);

__device__ int warps() {
  return blockDim.x / kWarpSize;
}

// A block's share of k.
struct Part {
  int index;
  int first_col;
  int cols;
};

// One warp's chunks of the weights, on their way through shared memory.
template <class Operand, bool kGated>
class WeightStream {
 public:
  __device__ WeightStream(const Product& product, const WorkItem& work, Part part, Chunk* ring)
      : ring_(ring + threadIdx.x / kWarpSize),
        row_bytes_(product.k * Operand::kWeightBytes),
        part_bytes_(part.cols * Operand::kWeightBytes) {
    const int row = lane() / 8;
    const int lower_row = kGated ? product.n : 8;
    source_ = static_cast<const std::byte*>(product.weights) +
              int64_t{work.weight_row + row} * row_bytes_ + part.first_col * Operand::kWeightBytes;
    lower_half_ = lower_row * row_bytes_;
    rows_left_ = kGated ? kChunkRows : product.n - work.first_col - row;
    if constexpr (Operand::kScaled) {
      const int own_row = work.weight_row + lane() / 4;  // 8 divides n.
      scales_[0] = product.scales.of_row(own_row);
      scales_[1] = product.scales.of_row(own_row + (rows_left_ > 8 ? lower_row : 0));
      if (work.rows > 0 && has(threadIdx.x * 8)) {
        for (const float* scales : scales_) prefetch_line(scales + threadIdx.x * 8);
      }
    }
  }

  __device__ void request(int slot, int chunk) const {
    if (has(chunk)) {
      const int row = lane() / 8;
      const int offset = chunk * kChunkRowBytes + lane() % 8 * 16;
      // The swizzle comes last. Where ptxas 13.0 can split a uniform term off the address of a copy
      // with a cache hint, it emits an illegal instruction.
      const uint32_t place =
          shared_address(&ring_[slot * warps()][row][lane() % 8]) ^ swizzle(row, 0) * 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        copy_async_once(place + 4 * i * kChunkRowBytes,
                        source_ + i / 2 * lower_half_ + i % 2 * 4 * row_bytes_ + offset,
                        offset < part_bytes_ && 4 * i < rows_left_);
      }
    }
    commit_copies();
  }

  // `input` is this lane's row, or null. The first kDepth chunks have been requested.
  __device__ void accumulate(const bf16* input, float (&sums)[4]) const {
    constexpr int kAtOnce = kDepth / Operand::kInputPieces;
    const int warp = threadIdx.x / kWarpSize;
    Operand operands[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) operands[i] = load(input, warp + i * warps());
    int first_slot = 0;
    for (int first = warp; has(first); first += kAtOnce * warps()) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int chunk = first + i * warps();
        wait_for_copies<kDepth - 1>();
        __syncwarp();
        if (has(chunk)) multiply(first_slot + i, operands[i], sums);
        __syncwarp();
        if (has(chunk + kAtOnce * warps())) operands[i] = load(input, chunk + kAtOnce * warps());
        request(first_slot + i, chunk + kDepth * warps());
      }
      first_slot = (first_slot + kAtOnce) % kDepth;
    }
  }

 private:
  __device__ bool has(int chunk) const { return chunk * kChunkRowBytes < part_bytes_; }

  __device__ Operand load(const bf16* input, int chunk) const {
    Operand operand;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = chunk * kChunkRowBytes + lane_piece(half) * 16;
      if (input == nullptr || offset >= part_bytes_) continue;
      const auto* pieces = reinterpret_cast<const uint4*>(input + offset / Operand::kWeightBytes);
#pragma unroll
      for (int i = 0; i < Operand::kInputPieces; ++i) operand.input[half][i] = pieces[i];
    }
    if constexpr (Operand::kScaled) {
      if (!has(chunk)) return operand;
      operand.scales[0] = __ldg(scales_[0] + chunk);
      operand.scales[1] = __ldg(scales_[1] + chunk);
    }
    return operand;
  }

  __device__ void multiply(int slot, const Operand& operand, float (&sums)[4]) const {
    WeightPieces weights;
    weights.load(ring_[slot * warps()]);
    operand.multiply(weights, sums);
  }

  Chunk* ring_;
  const std::byte* source_;
  const float* scales_[2] = {};
  int row_bytes_;
  int part_bytes_;  // Of each row.
  int lower_half_;  // From weight row 0 to row 8, in bytes.
  int rows_left_;
};

// Blocks that have waited with their weights at hand leave memory idle until they have finished and
// others have taken their places. So some of them ask for those successors' weights.
template <class Operand, bool kGated>
__device__ void prefetch_for(const WorkList& list, int item) {
  const WorkItem work = list[item];
  if (work.rows == 0) return;
  const Product& product = list.product_of(work);
  const int64_t row_bytes = product.k * Operand::kWeightBytes;
  const auto* weights =
      static_cast<const std::byte*>(product.weights) + work.weight_row * row_bytes;
  const int rows = kGated ? kChunkRows / 2 : min(kChunkRows, product.n - work.first_col);
  prefetch(weights, rows * row_bytes);
  if (kGated) prefetch(weights + product.n * row_bytes, rows * row_bytes);
}

// How a launch spends its wait for the kernel before it.
struct Waiting {
  int resident;  // Blocks that fit on the GPU together. Only so many can be early.
  int ahead;     // Blocks that call prefetch_for() their successor.
  int early;     // The first blocks, which are likely to wait, and know their weights meanwhile.
  int pace;      // Clock cycles from one chunk that an early block requests to the next.
};

// Requests the first chunks and enters the op. A burst of requests would queue ahead of the few
// loads of the kernels that are still running, so they are spread out until the first warp is in.
template <class Stream>
__device__ void enter_paced(const Stream& weights, const GroupedGemm& gemm, const Waiting& waiting,
                            Stamp stamp) {
  __shared__ int entered;
  const int warp = threadIdx.x / kWarpSize;
  if (threadIdx.x == 0) entered = 0;
  __syncthreads();
  const int64_t start = clock64();
  // Returns whether the block is still early.
  const auto wait_for_turn = [&](int turn) {
    bool early = warp > 0;
    if (lane() == 0) {
      while (early && (early = atomicOr(&entered, 0) == 0) &&
             clock64() - start < turn * waiting.pace) {
        __nanosleep(40);
      }
    }
    return __all_sync(kWholeWarp, early);
  };
#pragma unroll 1
  for (int slot = 0; slot < kDepth; ++slot) {
    wait_for_turn(warp + slot * warps());
    weights.request(slot, warp + slot * warps());
  }
  constexpr int kBytes = sizeof(Chunk);
  int offset = blockIdx.x * kBytes;
#pragma unroll 1
  for (int turn = kDepth * warps();
       warp == 1 && offset < gemm.upcoming_bytes && wait_for_turn(turn);
       ++turn, offset += waiting.early * kBytes) {
    if (threadIdx.x != kWarpSize) continue;
    prefetch(static_cast<const std::byte*>(gemm.upcoming) + offset,
             min(kBytes, gemm.upcoming_bytes - offset));
  }
  enter_op(stamp);
  if (threadIdx.x == 0) atomicOr(&entered, 1);
}

struct Plan {
  WorkList list;
  Waiting waiting;
  int part_cols;
  int ring_bytes;  // Of shared memory.
};

// The grid is [items, parts].
template <class Operand, bool kGated>
__global__ __launch_bounds__(kMaxWarps* kWarpSize,
                             kWarpsPerMultiprocessor /
                                 kMaxWarps) void streaming_gemm(const __grid_constant__ Plan plan,
                                                                Stamp stamp) {
  extern __shared__ __align__(128) Chunk ring[];  // Copies that straddle lines are far slower.
  const auto& [list, waiting, part_cols, ring_bytes] = plan;
  if (!kGated) let_next_kernel_start();
  const int item = blockIdx.x;
  const bool needs_routing = kGated && list.needs_routing() && item >= list.dense_items;
  if (needs_routing) enter_op(stamp);

  const WorkItem work = list[item];
  const Product& product = list.product_of(work);
  Part part{0, 0, product.k};
  if constexpr (!kGated && !Operand::kScaled) {
    part.index = blockIdx.y;
    part.first_col = part.index * part_cols;
    part.cols = min(part_cols, product.k - part.first_col);
  }
  const int first_input_col = kGated ? 0 : list.slice_of(work) * product.k + part.first_col;
  const WeightStream<Operand, kGated> weights(product, work, part, ring);
  if (item < waiting.early && work.rows > 0) {
    enter_paced(weights, list.gemm, waiting, stamp);
  } else {
    if (work.rows > 0) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        weights.request(slot, threadIdx.x / kWarpSize + slot * warps());
      }
    }
    if (!needs_routing) enter_op(stamp);
  }
  if (threadIdx.x == blockDim.x - 1 && item < waiting.ahead) {
    prefetch_for<Operand, kGated>(list, item + waiting.resident);
  }
  if (work.rows == 0) return;

  const int row = lane() / 4;
  const bf16* input = nullptr;
  if (row < work.rows) {
    input = static_cast<const bf16*>(product.in) +
            int64_t{list.source_row(work, row)} * product.in_cols() + first_input_col;
  }
  float sums[4] = {};
  weights.accumulate(input, sums);
  __shared__ WarpSums<kChunkRows> all[kMaxWarps];
  store_totals<kMaxWarps, kGated>(sums, all, list, work, part.index * list.gemm.dense_rows);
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
          .waiting = {resident, context.multiprocessors, early, pace},
          .part_cols = chunks * chunk_cols(gemm),
          .ring_bytes = std::min(chunks, kDepth * warps) * static_cast<int>(sizeof(Chunk))};
}

}  // namespace

void run_streaming(const Context& context, const GroupedGemm& gemm) {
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
