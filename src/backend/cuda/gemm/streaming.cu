#include <algorithm>

#include "backend/cuda/gemm/work.cuh"
#include "backend/cuda/launch.cuh"

// A block multiplies 16 rows of weights by up to 8 rows of input, and its warps split k. It asks
// for up to 64 KiB of weights at once, and where it can before the previous kernel has finished,
// so that memory stays busy across the small kernels between two products.
namespace lockstep::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWeightRows = 16;
constexpr int kChunkCols = 64;
constexpr int kDepth = 4;  // Chunks that a warp has in flight.

// Odd rows have their halves swapped, which spreads a fragment's loads over all banks.
using Chunk = uint4[kWeightRows][kChunkCols / 8];
using PartialSums = float[kWarps][kStreamingTileRows][kWeightRows];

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

template <bool kGated>
__global__ __launch_bounds__(kWarps* kWarpSize,
                             3) void streaming_gemm(const __grid_constant__ WorkList list,
                                                    Stamp stamp) {
  extern __shared__ Chunk ring[];
  __shared__ PartialSums partial;
  if (!kGated) let_next_kernel_start();
  const bool needs_routing = kGated && static_cast<int>(blockIdx.x) >= list.dense_items;
  if (needs_routing) enter_op(stamp);

  const Work work = list[blockIdx.x];
  const Product& product = list.product_of(work);
  const WeightStream<kGated> weights(product, work, ring);
  if (work.rows > 0) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      weights.request(slot, threadIdx.x / kWarpSize + slot * kWarps);
    }
  }
  if (!needs_routing) enter_op(stamp);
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
  launch(context, gated ? streaming_gemm<true> : streaming_gemm<false>,
         {dim3(list.max_items()), dim3(kWarps * kWarpSize), ring_bytes}, list, context.stamp);
}

}  // namespace lockstep::cuda
