#include <algorithm>

#include "backend/cuda/attention/products.cuh"
#include "backend/cuda/gemm/four_bit/codes.cuh"
#include "backend/cuda/launch.cuh"

// Products of many rows and four-bit weights, with persistent blocks. The codes are widened in
// registers, as the left operand of wgmma on Hopper and of mma.sync elsewhere.
//   Tiles: 256 weight rows by 64 or 128 rows of input, 128 columns of k to each of three stages.
//   Warps: eight, which all copy, two stages ahead and on into the block's next item. Each widens
//          one of its two tiles while the tensor cores multiply by the other.
//   Bound: widening up to 64 rows an expert, and the bfloat16 tensor cores beyond.
namespace lockstep::cuda {
namespace {

using namespace four_bit;

constexpr int kWarps = kFourBitPanelRows / kWarpWeightRows;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStages = 3;
constexpr int kHalves = kChunkCols / kPanelCols;
static_assert(kThreads == kFourBitPanelRows);

using Input = Panels<kFourBitTileRows>;

// Its weight rows are in the order of warp, slot and quad.
struct alignas(kTileAlignment) Stage {
  std::byte input[Input::bytes(kChunkCols)];
  uint4 codes[kFourBitPanelRows][kChunkRuns];      // See place_of_run().
  uint32_t scales[kFourBitPanelRows][kChunkRuns];  // From prepare().
};

struct Shared {
  Stage stages[kStages];
  WorkItem work[kStages];
};

// Spreads the same run of eight rows over all banks.
__device__ int place_of_run(int row, int run) {
  return run ^ row / 2 % kChunkRuns;
}

// Walks through the chunks of this block's items, and brings each into a stage.
template <class Codes>
class Fetcher {
 public:
  __device__ Fetcher(const WorkList& list, Shared& shared) : list_(list), shared_(shared) {
    begin_item(blockIdx.x);
  }

  // Starts on the next chunk. Once the work has run out, it says so in the stage.
  __device__ void request() {
    if (threadIdx.x == 0) shared_.work[stage_] = work_;
    if (work_.rows > 0) {
      request_weights(list_.product_of(work_), shared_.stages[stage_]);
      request_input(list_.product_of(work_), shared_.stages[stage_]);
    }
    commit_copies();
  }

  // Scales need arithmetic, so they come through registers. This stores them, and moves on.
  __device__ void complete() {
#pragma unroll
    for (int i = 0; i < kChunkRuns; ++i) {
      shared_.stages[stage_].scales[own_row(i)][own_run()] = Codes::prepare(scales_[i]);
    }
    stage_ = (stage_ + 1) % kStages;
    col_ += kChunkCols;
    if (work_.rows > 0 && col_ >= list_.product_of(work_).k) begin_item(item_ + gridDim.x);
  }

 private:
  static constexpr int kRowPieces = kChunkCols / 8;  // Of input.
  static constexpr int kRowsAtOnce = kThreads / kRowPieces;
  static constexpr int kPasses = kFourBitTileRows / kRowsAtOnce;

  // A thread fetches the same run of four weight rows.
  static __device__ int own_run() { return threadIdx.x % kChunkRuns; }
  static __device__ int own_row(int i) { return (i * kThreads + threadIdx.x) / kChunkRuns; }

  __device__ void begin_item(int item) {
    item_ = item;
    col_ = 0;
    work_ = list_[item];
#pragma unroll
    for (int i = 0; i < kChunkRuns; ++i) {
      const int quad = own_row(i) / kWarpWeightRows * 8 + own_row(i) % 8;
      first_runs_[i] = first_run_of(list_.product_of(work_),
                                    weight_row_of(list_, work_, quad, own_row(i) / 8 % kSlots));
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsAtOnce + threadIdx.x / kRowPieces;
      sources_[pass] = row < work_.rows ? list_.source_row(work_, row) : -1;
    }
  }

  // Past the end of k the last run repeats, and meets an input of zeros.
  __device__ void request_weights(const Product& product, Stage& stage) {
    const int in_row = min(col_ / kRunCols + own_run(), product.k / kRunCols - 1);
#pragma unroll
    for (int i = 0; i < kChunkRuns; ++i) {
      const uint32_t run = first_runs_[i] + in_row;
      copy_async(shared_address(&stage.codes[own_row(i)][place_of_run(own_row(i), own_run())]),
                 static_cast<const uint4*>(product.weights) + run);
      scales_[i] = Codes::fetch(product.groups, run);
    }
  }

  // What the stage holds for rows past the last goes only into sums that are never stored.
  __device__ void request_input(const Product& product, Stage& stage) const {
    const int col = threadIdx.x % kRowPieces * 8;
    const uint32_t place = Input{shared_address(stage.input)}.at(threadIdx.x / kRowPieces, col);
    const bf16* input = static_cast<const bf16*>(product.in) + col_ + col;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (sources_[pass] < 0) continue;
      copy_async(place + pass * kRowsAtOnce * Input::kRowBytes,
                 input + int64_t{sources_[pass]} * product.k, col_ + col < product.k);
    }
  }

  const WorkList& list_;
  Shared& shared_;
  WorkItem work_;
  int item_ = 0;
  int col_ = 0;
  int stage_ = 0;
  uint32_t first_runs_[kChunkRuns];
  int sources_[kPasses];
  RunScales scales_[kChunkRuns];
};

// Waits for the older of the two chunks that are on their way.
__device__ void publish_stage() {
  wait_for_copies<kStages - 2>();
#if LOCKSTEP_HOPPER
  fence_async_proxy();
#endif
  __syncthreads();
}

using LeftOperands = uint32_t[kPanelCols / 16][4];

// For one of the warp's tiles and one half of a chunk. A lane's pairs of columns are the same byte
// of every word; the product puts the byte's upper code into bits 16-19.
template <class Codes>
__device__ void widen_tile(const Stage& stage, int tile, int half, LeftOperands& operands) {
  const uint32_t own_byte = 0x4440 + threadIdx.x % 4;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = threadIdx.x / kWarpSize * kWarpWeightRows + tile * 16 + lower * 8 + lane() / 4;
    const uint2 prepared = *reinterpret_cast<const uint2*>(&stage.scales[row][2 * half]);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const uint4 codes = stage.codes[row][place_of_run(row, 2 * half + run)];
      const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t& pair = operands[2 * run + i / 2][i % 2 * 2 + lower];
        pair = Codes::widen(__byte_perm(words[i], 0, own_byte) * 0x1001,
                            run == 0 ? prepared.x : prepared.y, i / 2);
        asm volatile("" : "+r"(pair));  // Keeps this ahead of the product's fence.
      }
    }
  }
}

template <class Codes, bool kGated, int kBlocks>
__device__ void store_item(const float (&sums)[2][kBlocks][4], const WorkList& list,
                           const WorkItem& work) {
  const Product& product = list.product_of(work);
  const int quad = threadIdx.x / 4;
  const int col = work.first_col + column_of(kGated, quad, 0);
  if (col >= product.n) return;
  float factors[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    factors[slot] = row_factor<Codes>(product, weight_row_of(list, work, quad, slot));
  }
  const int first_row = threadIdx.x % 4 * 2;
  bf16* first =
      static_cast<bf16*>(product.out) + int64_t{work.first_row + first_row} * product.n + col;
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const int down = i / 2 * 8 + i % 2;
    if (first_row + down >= work.rows) break;
    const auto sum = [&](int slot) {
      return factors[slot] * sums[slot / 2][i / 2][slot % 2 * 2 + i % 2];
    };
    bf16* out = first + down * product.n;
    if constexpr (kGated) {
      *reinterpret_cast<uint32_t*>(out) = pack_bf16(gate(sum(0), sum(2)), gate(sum(1), sum(3)));
    } else {
      *reinterpret_cast<uint2*>(out) = {pack_bf16(sum(0), sum(1)), pack_bf16(sum(2), sum(3))};
    }
  }
}

// One item of at most kRows rows, whose first chunk has been published in stage `current`.
template <class Codes, int kRows>
__device__ __forceinline__ void multiply_item(const WorkList& list, const WorkItem& work,
                                              Shared& shared, Fetcher<Codes>& fetcher,
                                              int& current) {
  float sums[2][kRows / 8][4] = {};
  const int k = __shfl_sync(kWholeWarp, list.product_of(work).k, 0);
#pragma unroll 1
  for (int col = 0; col < k; col += kChunkCols, current = (current + 1) % kStages) {
    fetcher.request();
    const Stage& stage = shared.stages[current];
    LeftOperands operands[2];
#pragma unroll
    for (int turn = 0; turn < 2 * kHalves; ++turn) {
      const int tile = turn % 2;
      const int half = turn / 2;
      finish_products<1>(sums[tile]);
      widen_tile<Codes>(stage, tile, half, operands[tile]);
      const Panels<kRows> input{shared_address(stage.input) + half * Input::kPanelBytes};
      start_transposed_product(sums[tile], operands[tile], input, /*add=*/true);
    }
    finish_products<0>(sums[0]);
    finish_products<0>(sums[1]);
    fetcher.complete();
    publish_stage();
  }
  if (list.gemm.gated()) {
    store_item<Codes, true>(sums, list, work);
  } else {
    store_item<Codes, false>(sums, list, work);
  }
  __syncwarp();
}

template <class Codes>
__global__ __launch_bounds__(kThreads, 1) void four_bit_tall(const __grid_constant__ WorkList list,
                                                             Stamp stamp) {
  extern __shared__ __align__(kTileAlignment) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  enter_op(stamp);
  Fetcher<Codes> fetcher(list, shared);
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) {
    fetcher.request();
    fetcher.complete();
  }
  publish_stage();
  for (int current = 0;;) {
    const WorkItem work = shared.work[current];
    const int rows = __shfl_sync(kWholeWarp, work.rows, 0);  // Shows ptxas that it is uniform.
    if (rows == 0) return;
    if (rows <= kFourBitTileRows / 2) {
      multiply_item<Codes, kFourBitTileRows / 2>(list, work, shared, fetcher, current);
    } else {
      multiply_item<Codes, kFourBitTileRows>(list, work, shared, fetcher, current);
    }
  }
}

}  // namespace

void run_four_bit_tall(const Context& context, const GroupedGemm& gemm) {
  const WorkList list(gemm, kFourBitTileRows, kWarps * warp_cols(gemm.gated()));
  auto* kernel = gemm.format() == Format::kInt4    ? four_bit_tall<Int4>
                 : gemm.format() == Format::kMxfp4 ? four_bit_tall<Mxfp4>
                                                   : four_bit_tall<Nvfp4>;
  const int blocks = std::min(context.multiprocessors, list.max_items());
  launch(context, kernel, {dim3(blocks), dim3(kThreads), sizeof(Shared)}, list, context.stamp);
}

}  // namespace lockstep::cuda
