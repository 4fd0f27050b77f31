#include <algorithm>

#include "backend/cuda/gemm/work.cuh"
#include "backend/cuda/launch.cuh"

// A block multiplies 16 rows of weights by up to 8 rows of input, and its warps split k. It asks
// for up to 64 KiB of weights at once, and where it can before the previous kernel has finished,
// so that memory stays busy across the small kernels between two products.
namespace lockstep::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerMultiprocessor = 3;
constexpr int kWeightRows = 16;
constexpr int kChunkCols = 64;
constexpr int kDepth = 4;                   // Chunks that a warp has in flight.
constexpr int kGentleBytesPerCycle = 1400;  // A little under what an H100's memory delivers.

// Odd rows have their halves swapped, which spreads a fragment's loads over all banks.
using Chunk = uint4[kWeightRows][kChunkCols / 8];
using PartialSums = float[kWarps][kStreamingTileRows][kWeightRows];

// Pulls a multiple of 16 bytes into L2. Before Hopper no kernel waits, so there is no need.
__device__ void prefetch([[maybe_unused]] const void* data, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
#endif
}

// One warp's chunks of the weights, on their way through shared memory.
template <bool kGated>
class WeightStream {
 public:
  __device__ WeightStream(const Product& product, const Work& work, Chunk* ring)
      : ring_(ring + threadIdx.x / kWarpSize), k_(product.k) {
    const int row = lane() / 8;
    source_ = static_cast<const bf16*>(product.weights) + int64_t{work.weight_row + row} * k_;
    lower_half_ = (kGated ? product.n : 8) * k_;
    rows_left_ = kGated ? kWeightRows : product.n - work.first_col - row;
  }

  __device__ void request(int slot, int chunk) const {
    if (chunk * kChunkCols < k_) {
      const int row = lane() / 8;
      const int col = chunk * kChunkCols + lane() % 8 * 8;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4& place = ring_[slot * kWarps][row + 4 * i][(lane() % 8) ^ (row % 2 * 4)];
        copy_async_once(shared_address(&place),
                        source_ + i / 2 * lower_half_ + i % 2 * 4 * k_ + col,
                        col < k_ && 4 * i < rows_left_);
      }
    }
    commit_copies();
  }

  // Each lane takes 8 consecutive columns of both operands, which permutes k alike in both.
  __device__ void multiply(int slot, const uint4 (&input)[2], float (&sums)[4]) const {
    const int row = lane() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int piece = (lane() % 4 + 4 * half) ^ (row % 2 * 4);
      const uint4 upper = ring_[slot * kWarps][row][piece];
      const uint4 lower = ring_[slot * kWarps][row + 8][piece];
      mma_16x8x16(sums, {upper.x, lower.x, upper.y, lower.y}, input[half].x, input[half].y);
      mma_16x8x16(sums, {upper.z, lower.z, upper.w, lower.w}, input[half].z, input[half].w);
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  Chunk* ring_;
  const bf16* source_;
  int k_;
  int lower_half_;  // From weight row 0 to row 8, in elements.
  int rows_left_;
};

// `input` is this lane's row, or null. The first kDepth chunks have been requested.
template <bool kGated>
__device__ void accumulate(const WeightStream<kGated>& weights, const bf16* input, int k,
                           float (&sums)[4]) {
  for (int first = threadIdx.x / kWarpSize; first * kChunkCols < k; first += kDepth * kWarps) {
    uint4 pieces[kDepth][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kDepth; ++i) {
      const int col = (first + i / 2 * kWarps) * kChunkCols + i % 2 * 32 + threadIdx.x % 4 * 8;
      if (input != nullptr && col < k) {
        pieces[i / 2][i % 2] = *reinterpret_cast<const uint4*>(input + col);
      }
    }
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const int chunk = first + slot * kWarps;
      wait_for_copies<kDepth - 1>();
      __syncwarp();
      if (chunk * kChunkCols < k) weights.multiply(slot, pieces[slot], sums);
      __syncwarp();
      weights.request(slot, chunk + kDepth * kWarps);
    }
  }
}

template <bool kGated>
__device__ void store(const float (&sums)[4], PartialSums& partial, const Product& product,
                      const Work& work, bool as_float) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    partial[threadIdx.x / kWarpSize][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i];
  }
  __syncthreads();
  constexpr int kCols = kGated ? kWeightRows / 2 : kWeightRows;
  const int row = threadIdx.x / kCols;
  const int col = threadIdx.x % kCols;
  if (row >= work.rows || work.first_col + col >= product.n) return;
  const auto total = [&](int weight_row) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += partial[warp][row][weight_row];
    return sum;
  };
  const float value = kGated ? gate(total(col), total(col + kCols)) : total(col);
  const int64_t index = int64_t{work.first_row + row} * product.n + work.first_col + col;
  if (as_float) {
    static_cast<float*>(product.out)[index] = value;
  } else {
    static_cast<bf16*>(product.out)[index] = __float2bfloat16(value);
  }
}

// Blocks that have waited with their weights at hand leave memory idle until they have finished and
// others have taken their places. So some of them ask for those successors' weights.
template <bool kGated>
__device__ void prefetch_for(const WorkList& list, int item) {
  const Work work = list[item];
  const Product& product = list.product_of(work);
  const bf16* weights =
      static_cast<const bf16*>(product.weights) + int64_t{work.weight_row} * product.k;
  if (work.rows == 0) return;
  const int rows = kGated ? kWeightRows / 2 : min(kWeightRows, product.n - work.first_col);
  prefetch(weights, rows * product.k * sizeof(bf16));
  if (kGated) prefetch(weights + product.n * product.k, rows * product.k * sizeof(bf16));
}

// How a launch spends its wait for the kernel before it.
struct Overlap {
  int resident;  // Blocks that fit on the GPU together. Only so many can be early.
  int ahead;     // Blocks that call prefetch_for() their successor.
  int early;     // The first blocks, which are likely to wait, and know their weights meanwhile.
  int pace;      // Clock cycles from one chunk that an early block requests to the next.
};

// Requests the first chunks and enters the op. A burst of requests would queue ahead of the few
// loads of the kernels that are still running, so they are spread out until the first warp is in.
template <bool kGated>
__device__ void enter_gently(const WeightStream<kGated>& weights, const GroupedGemm& gemm,
                             const Overlap& overlap, Stamp stamp) {
  __shared__ int entered;
  const int warp = threadIdx.x / kWarpSize;
  if (threadIdx.x == 0) entered = 0;
  __syncthreads();
  const int64_t start = clock64();
  // Returns whether the block is still early.
  const auto wait_for_turn = [&](int turn) {
    bool early = warp > 0;
    if (threadIdx.x % kWarpSize == 0) {
      while (early && (early = atomicOr(&entered, 0) == 0) &&
             clock64() - start < turn * overlap.pace) {
        __nanosleep(40);
      }
    }
    return __all_sync(kWholeWarp, early);
  };
#pragma unroll 1
  for (int slot = 0; slot < kDepth; ++slot) {
    wait_for_turn(warp + slot * kWarps);
    weights.request(slot, warp + slot * kWarps);
  }
  constexpr int kBytes = sizeof(Chunk);
  int offset = blockIdx.x * kBytes;
#pragma unroll 1
  for (int turn = kDepth * kWarps; warp == 1 && offset < gemm.upcoming_bytes && wait_for_turn(turn);
       ++turn, offset += overlap.early * kBytes) {
    if (threadIdx.x != kWarpSize) continue;
    prefetch(static_cast<const std::byte*>(gemm.upcoming) + offset,
             min(kBytes, gemm.upcoming_bytes - offset));
  }
  enter_op(stamp);
  if (threadIdx.x == 0) atomicOr(&entered, 1);
}

template <bool kGated>
__global__ __launch_bounds__(kWarps* kWarpSize, kBlocksPerMultiprocessor) void streaming_gemm(
    const __grid_constant__ WorkList list, Overlap overlap, Stamp stamp) {
  extern __shared__ __align__(128) Chunk ring[];  // Copies that straddle lines are far slower.
  __shared__ PartialSums partial;
  if (!kGated) let_next_kernel_start();
  const int item = blockIdx.x;
  const bool needs_routing = kGated && item >= list.dense_items;
  if (needs_routing) enter_op(stamp);

  const Work work = list[item];
  const Product& product = list.product_of(work);
  const WeightStream<kGated> weights(product, work, ring);
  if (item < overlap.early && work.rows > 0) {
    enter_gently(weights, list.gemm, overlap, stamp);
  } else {
    if (work.rows > 0) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        weights.request(slot, threadIdx.x / kWarpSize + slot * kWarps);
      }
    }
    if (!needs_routing) enter_op(stamp);
  }
  if (threadIdx.x == blockDim.x - 1 && item < overlap.ahead) {
    prefetch_for<kGated>(list, item + overlap.resident);
  }
  if (work.rows == 0) return;

  const int row = threadIdx.x % kWarpSize / 4;
  const bf16* input = nullptr;
  if (row < work.rows) {
    input = static_cast<const bf16*>(product.in) + int64_t{list.source_row(work, row)} * product.k;
  }
  float sums[4] = {};
  accumulate(weights, input, product.k, sums);
  store<kGated>(sums, partial, product, work, list.gemm.epilogue == Epilogue::kStoreFloat);
}

}  // namespace

void run_streaming(const Context& context, const GroupedGemm& gemm) {
  const bool gated = gemm.epilogue == Epilogue::kGated;
  const WorkList list(gemm, kStreamingTileRows, gated ? kWeightRows / 2 : kWeightRows);
  const int chunks = ceil_div(std::max(gemm.dense.k, gemm.routed.k), kChunkCols);
  const int ring_bytes = std::min(chunks, kDepth * kWarps) * sizeof(Chunk);
  const int resident = kBlocksPerMultiprocessor * context.multiprocessors;
  // The experts' second product follows a kernel that keeps memory busy to its end.
  const bool waits = context.generation >= kHopper && (gated || gemm.max_tiles == 0);
  const int early = waits ? std::min(list.dense_items, resident) : 0;
  const int pace = early * static_cast<int>(sizeof(Chunk)) / kGentleBytesPerCycle;
  const Overlap overlap{resident, context.multiprocessors, early, pace};
  launch(context, gated ? streaming_gemm<true> : streaming_gemm<false>,
         {dim3(list.max_items()), dim3(kWarps * kWarpSize), ring_bytes}, list, overlap,
         context.stamp);
}

}  // namespace lockstep::cuda
