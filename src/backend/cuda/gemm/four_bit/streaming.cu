#include "backend/cuda/gemm/four_bit/codes.cuh"
#include "backend/cuda/launch.cuh"

// Products of few rows and four-bit weights, with mma.sync. The codes go from memory straight into
// registers, and are widened there.
//   Tiles: a warp takes 32 weight rows by up to 8 rows of input, in chunks of 128 columns. Each
//          lane has one run of a chunk, in both operands, which permutes k alike in both.
//   Warps: eight, each with two chunks in flight. Up to all of them split k, and add up in a fixed
//          order; the rest take further weight rows.
//   Bound: reading the weights. Widening takes about five instructions for two of them, which is
//          half of what an H100 can issue meanwhile.
namespace lockstep::cuda {
namespace {

using namespace four_bit;

constexpr int kWarps = 8;
constexpr int kDepth = 2;  // Chunks that a warp has in flight.
constexpr int kRunWords = kRunCols / kCodesPerWord;

using Sums = float[kSlots / 2][4];
// The padding spreads a warp's stores over the banks.
using PartialSums = float[kWarps][kStreamingTileRows][kWarpWeightRows + 4];

// A lane's part of a chunk.
struct Operands {
  uint4 codes[kSlots];
  RunScales scales[kSlots];
  uint4 input[kRunWords];  // A piece for each word of codes.
};

__device__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// One warp's share of a work item. A lane whose run lies past the end of k reads the last one in
// its place, and multiplies by zeros.
template <class Codes>
class WarpProduct {
 public:
  __device__ WarpProduct(const WorkList& list, const WorkItem& work, int splitters)
      : codes_(static_cast<const uint4*>(list.product_of(work).weights)),
        groups_(list.product_of(work).groups),
        runs_(list.product_of(work).k / kRunCols),
        first_(threadIdx.x / kWarpSize % splitters * kChunkRuns),
        step_(splitters * kChunkRuns) {
    const int quad = threadIdx.x / kWarpSize / splitters * 8 + lane() / 4;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int row = weight_row_of(list, work, quad, slot);
      first_runs_[slot] = first_run_of(list.product_of(work), row);
      factors_[slot] = row_factor<Codes>(list.product_of(work), row);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) load_weights(ring_[i], first_ + i * step_);
  }

  // `input` is this lane's row.
  __device__ void run(const bf16* input, PartialSums& partial) {
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) load_input(ring_[i], input, first_ + i * step_);
#pragma unroll 1
    for (int first = first_; first < runs_; first += kDepth * step_) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int chunk = first + i * step_;
        if (chunk < runs_) multiply(ring_[i], chunk + lane() % kChunkRuns < runs_, sums);
        if (chunk + kDepth * step_ >= runs_) continue;
        load_weights(ring_[i], chunk + kDepth * step_);
        load_input(ring_[i], input, chunk + kDepth * step_);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* quad = &partial[threadIdx.x / kWarpSize][lane() % 4 * 2 + i][lane() / 4 * kSlots];
      *reinterpret_cast<float4*>(quad) = {sums[0][i] * factors_[0], sums[0][i + 2] * factors_[1],
                                          sums[1][i] * factors_[2], sums[1][i + 2] * factors_[3]};
    }
  }

 private:
  // A chunk goes by its first run.
  __device__ int own_run(int chunk) const { return min(chunk + lane() % kChunkRuns, runs_ - 1); }

  __device__ void load_weights(Operands& operands, int chunk) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const uint32_t run = first_runs_[slot] + own_run(chunk);
      operands.codes[slot] = __ldcs(codes_ + run);
      operands.scales[slot] = Codes::fetch(groups_, run);
    }
  }

  __device__ void load_input(Operands& operands, const bf16* input, int chunk) const {
    const auto* pieces = reinterpret_cast<const uint4*>(input + own_run(chunk) * kRunCols);
#pragma unroll
    for (int word = 0; word < kRunWords; ++word) operands.input[word] = pieces[word];
  }

  // A shift brings codes j and j + 4 of a word into place, so the input is paired in that way too.
  static __device__ void multiply(const Operands& operands, bool has_run, Sums& sums) {
    uint32_t prepared[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      prepared[slot] = has_run ? Codes::prepare(operands.scales[slot]) : 0;
    }
#pragma unroll
    for (int step = 0; step < 2 * kRunWords; ++step) {
      const int word = step / 2;
      const uint32_t low = word_of(operands.input[word], step % 2);
      const uint32_t high = word_of(operands.input[word], step % 2 + 2);
      const auto widen = [&](int slot, int j) {
        const uint32_t codes = word_of(operands.codes[slot], word) >> 4 * (step % 2 * 2 + j);
        return Codes::widen(codes, prepared[slot], word / 2);
      };
#pragma unroll
      for (int slot = 0; slot < kSlots; slot += 2) {
        mma_16x8x16(sums[slot / 2],
                    {widen(slot, 0), widen(slot + 1, 0), widen(slot, 1), widen(slot + 1, 1)},
                    __byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632));
      }
    }
  }

  const uint4* codes_;
  GroupScales groups_;
  int runs_;   // Of a row.
  int first_;  // This warp's first chunk, and the distance to its next.
  int step_;
  uint32_t first_runs_[kSlots];
  float factors_[kSlots];
  Operands ring_[kDepth];
};

__device__ void store_totals(const PartialSums& partial, const WorkList& list, const WorkItem& work,
                             int splitters) {
  const bool gated = list.gemm.gated();
  const int col = threadIdx.x % list.item_cols;
  if (work.first_col + col >= list.product_of(work).n) return;
  // The inverse of column_of().
  const int place = gated ? col / 2 * kSlots + col % 2 : col;
  const int first_warp = place / kWarpWeightRows * splitters;
#pragma unroll 1
  for (int row = threadIdx.x / list.item_cols; row < work.rows;
       row += blockDim.x / list.item_cols) {
    const auto total = [&](int slots_on) {
      float sum = 0;
#pragma unroll 1
      for (int warp = first_warp; warp < first_warp + splitters; ++warp) {
        sum += partial[warp][row][place % kWarpWeightRows + slots_on];
      }
      return sum;
    };
    list.store(work, row, col, gated ? gate(total(0), total(2)) : total(0));
  }
}

// `splitters` consecutive warps share the same weight rows.
template <class Codes>
__global__ __launch_bounds__(kWarps* kWarpSize,
                             2) void four_bit_streaming(const __grid_constant__ WorkList list,
                                                        int splitters, Stamp stamp) {
  __shared__ __align__(16) PartialSums partial;
  if (!list.gemm.gated()) let_next_kernel_start();
  const bool needs_routing = list.gemm.gated() && blockIdx.x >= list.dense_items;
  if (needs_routing) enter_op(stamp);
  const WorkItem work = list[blockIdx.x];
  if (work.rows == 0) {
    if (!needs_routing) enter_op(stamp);
    return;
  }
  WarpProduct<Codes> warp(list, work, splitters);
  if (!needs_routing) enter_op(stamp);

  const Product& product = list.product_of(work);
  // Lanes past the last row repeat it, into sums that are never stored.
  const int64_t row = list.source_row(work, min(lane() / 4, work.rows - 1));
  warp.run(static_cast<const bf16*>(product.in) + row * product.k, partial);
  __syncthreads();
  store_totals(partial, list, work, splitters);
}

}  // namespace

void run_four_bit_streaming(const Context& context, const GroupedGemm& gemm) {
  // Most blocks are routed ones, if there are any.
  const int k = gemm.max_tiles > 0 ? gemm.routed.k : gemm.dense.k;
  int splitters = kWarps;
  while (splitters > 1 && splitters * kDepth * kChunkCols > k) splitters /= 2;
  const WorkList list(gemm, kStreamingTileRows, kWarps / splitters * warp_cols(gemm.gated()));
  auto* kernel = gemm.format() == Format::kInt4    ? four_bit_streaming<Int4>
                 : gemm.format() == Format::kMxfp4 ? four_bit_streaming<Mxfp4>
                                                   : four_bit_streaming<Nvfp4>;
  launch(context, kernel, {dim3(list.max_items()), dim3(kWarps * kWarpSize)}, list, splitters,
         context.stamp);
}

}  // namespace lockstep::cuda
