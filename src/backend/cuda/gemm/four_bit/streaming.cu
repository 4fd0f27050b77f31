#include <algorithm>

#include "backend/cuda/gemm/four_bit/codes.cuh"
#include "backend/cuda/gemm/streaming.cuh"

// Products of few rows and four-bit weights, with mma.sync.
//   Tiles: a warp takes 32 weight rows (gated: 16 of gate and 16 of up) by up to 8 rows of input,
//          in chunks of 256 columns. Each lane has one run of each half of a chunk, in both
//          operands, which permutes k alike in both.
//   Warps: four or eight, each with three chunks on their way through shared memory. Up to all of
//          them split k, and add up in a fixed order; the rest take further weight rows.
//   Bound: issuing instructions, of which a weight takes over two, and more in short rows.
// A shared expert in FP8 or bfloat16 takes the first blocks of the same launch, since a launch of
// its own would take about as long as all the others.
namespace lockstep::cuda {
namespace {

using namespace four_bit;

constexpr int kMaxWarps = 8;
constexpr int kWarpsPerMultiprocessor = 16;
constexpr int kDepth = 3;  // Chunks that a warp has in flight.
constexpr int kWarpRows = 2 * kChunkRows;
constexpr int kSlots = kWarpRows / 8;  // A lane's weight rows, which are 8 apart.
constexpr int kChunkCols = kChunkPieces * kRunCols;

// A warp's sums take the place of its first chunk. The padding spreads them over the banks.
union Stage {
  uint4 codes[2][kChunkPieces][kBandRows];  // Like two bands.
  float sums[kStreamingTileRows][kWarpRows + 4];
};

constexpr int warp_cols(bool gated) {
  return gated ? kChunkRows : kWarpRows;
}

__device__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// The weight rows of one warp.
struct WarpRows {
  int first;
  int lower;  // From row 0 to row kChunkRows.
  int cols;   // Of the output, from the first row's to the edge; may be 0 or less.
  bool gated;

  __device__ WarpRows(const WorkList& list, const WorkItem& work, int splitters)
      : gated(list.gemm.gated()) {
    const int n = list.product_of(work).n;
    const int skipped = threadIdx.x / kWarpSize / splitters * warp_cols(gated);
    first = work.weight_row + skipped;
    lower = gated ? n : kChunkRows;
    cols = n - work.first_col - skipped;
  }

  __device__ bool has(int row) const { return (gated ? row % kChunkRows : row) < cols; }
  // Those past the edge give some row that exists.
  __device__ int operator[](int row) const {
    return has(row) ? first + row / kChunkRows * lower + row % kChunkRows : 0;
  }
};

// One warp's share of a work item. A lane whose run lies past the end of k multiplies by zeros.
template <class Codes>
class WarpProduct {
 public:
  __device__ WarpProduct(const WorkList& list, const WorkItem& work, int splitters, Stage* ring)
      : product_(list.product_of(work)),
        rows_(list, work, splitters),
        groups_(product_.groups),
        runs_(product_.k / kRunCols),
        first_(threadIdx.x / kWarpSize % splitters * kChunkPieces),
        step_(splitters * kChunkPieces),
        ring_(ring + threadIdx.x / kWarpSize) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int run = lane() / kBandRows + i % 2 * 2;
      const int row = i / 2 * kBandRows + (lane() % kBandRows ^ run * 2);
      sources_[i / 2][i % 2] = place_of_run(rows_[row], run, runs_, groups_.band_shift);
    }
#pragma unroll 1
    for (int i = 0; i < kDepth; ++i) request(i, first_ + i * step_);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      first_scales_[slot] = groups_.place(rows_[8 * slot + lane() / 4], 0, product_.k);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) load_scales(half, first_);
    // Scales are loaded only one chunk ahead, so they should come from L2. A lane asks for those of
    // half a chunk, in one band.
#pragma unroll 1
    for (int run = first_ + lane() / 4 * step_ + lane() % 2 * 4; run < runs_; run += 8 * step_) {
      prefetch_line(static_cast<const Codes::Scale*>(groups_.values) +
                    groups_.place(rows_[lane() / 2 % 2 * kChunkRows], run, product_.k));
    }
  }

  // `input` is this lane's row.
  __device__ void run(const bf16* input) {
    float sums[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) load_input(half, input, first_);
#pragma unroll 1
    for (int chunk = first_, i = 0; chunk < runs_; chunk += step_, i = (i + 1) % kDepth) {
      wait_for_copies<kDepth - 1>();
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply(stage(i), half, chunk + lane_piece(half) < runs_, sums);
        if (chunk + step_ >= runs_) continue;
        load_scales(half, chunk + step_);
        load_input(half, input, chunk + step_);
      }
      __syncwarp();
      request(i, chunk + kDepth * step_);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) {
      const int row = i / 2 * 8 + lane() / 4;
      ring_->sums[lane() % 4 * 2 + i % 2][row] =
          sums[i / 4][i % 4] * Codes::row_factor(product_.scales.of_row(rows_[row]));
    }
  }

 private:
  __device__ Stage& stage(int i) const { return ring_[i * (blockDim.x / kWarpSize)]; }
  // A chunk goes by its first run.
  __device__ int own_run(int half, int chunk) const {
    return min(chunk + lane_piece(half), runs_ - 1);
  }

  __device__ void request(int i, int chunk) const {
    if (chunk < runs_) {
      // The lane comes last, for the reason given in gemm/streaming.cuh.
      const uint32_t place = shared_address(stage(i).codes) ^ lane() * 16;
#pragma unroll
      for (int piece = 0; piece < kChunkPieces; ++piece) {
        const int first_run = chunk + piece / 2 % 2 * 4;
        const uint32_t source = sources_[piece / 4][piece % 2] + (first_run << groups_.band_shift);
        copy_async_once(place + piece * kWarpSize * 16,
                        static_cast<const uint4*>(product_.weights) + source,
                        first_run + piece % 2 * 2 + lane() / kBandRows < runs_);
      }
    }
    commit_copies();
  }

  __device__ void load_scales(int half, int chunk) {
    const int along = own_run(half, chunk) >> groups_.run_shift << groups_.band_shift;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      scales_[half][slot] = fetch_scales<Codes>(groups_, first_scales_[slot] + along);
    }
  }

  __device__ void load_input(int half, const bf16* input, int chunk) {
    const auto* pieces = reinterpret_cast<const uint4*>(input + own_run(half, chunk) * kRunCols);
#pragma unroll
    for (int pair = 0; pair < kWordPairs; ++pair) input_[half][pair] = pieces[pair];
  }

  __device__ void multiply(const Stage& from, int half, bool has_run, float (&sums)[2][4]) const {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      uint4 codes[2];
      uint32_t prepared[2];
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        codes[lower] =
            from.codes[tile][lane_piece(half)][8 * lower + (lane() / 4 ^ lane() % 4 * 2)];
        prepared[lower] = has_run ? Codes::prepare(scales_[half][2 * tile + lower]) : 0;
      }
#pragma unroll
      for (int step = 0; step < 2 * kWordPairs; ++step) {
        const int word = step / kWordPairs * 2;
        const int pair = step % kWordPairs;
        const auto widen = [&](int lower, int next) {
          return Codes::widen(word_of(codes[lower], word + next), pair, prepared[lower]);
        };
        mma_16x8x16(sums[tile], {widen(0, 0), widen(1, 0), widen(0, 1), widen(1, 1)},
                    word_of(input_[half][pair], word), word_of(input_[half][pair], word + 1));
      }
    }
  }

  const Product& product_;
  WarpRows rows_;
  GroupScales groups_;
  int runs_;   // Of a row.
  int first_;  // This warp's first chunk, and the distance to its next.
  int step_;
  Stage* ring_;
  uint32_t sources_[2][2];  // The places of what this lane copies of the first four runs.
  uint32_t first_scales_[kSlots];
  RunScales scales_[2][kSlots];
  uint4 input_[2][kWordPairs];
};

__device__ void store_totals(const Stage* partial, const WorkList& list, const WorkItem& work,
                             int splitters) {
  const bool gated = list.gemm.gated();
  const int col = threadIdx.x % list.item_cols;
  if (work.first_col + col >= list.product_of(work).n) return;
  const int first_warp = col / warp_cols(gated) * splitters;
#pragma unroll 1
  for (int row = threadIdx.x / list.item_cols; row < work.rows;
       row += blockDim.x / list.item_cols) {
    const auto total = [&](int rows_on) {
      float sum = 0;
#pragma unroll 1
      for (int warp = first_warp; warp < first_warp + splitters; ++warp) {
        sum += partial[warp].sums[row][col % warp_cols(gated) + rows_on];
      }
      return sum;
    };
    list.store(work, row, col, gated ? list.gate(work, total(0), total(kChunkRows)) : total(0));
  }
}

// Short rows give a block too few bytes to have in flight. So one of its warps asks L2 for those of
// the block that will take its place. Only for a product that is not gated.
template <class Codes>
__device__ void prefetch_for(const WorkList& list, int item) {
  const WorkItem work = list[item];
  if (work.rows == 0) return;
  const Product& product = list.product_of(work);
  const int row_runs = product.k / kRunCols;
  const uint32_t first = static_cast<uint32_t>(work.weight_row) * row_runs;
  const int runs = min(list.item_cols, product.n - work.first_col) * row_runs;
  if (lane() == 0) prefetch(static_cast<const uint4*>(product.weights) + first, runs * 16);
#pragma unroll 1
  for (int run = lane() * 32; run < runs; run += kWarpSize * 32) {
    prefetch_line(static_cast<const Codes::Scale*>(product.groups.values) +
                  ((first + run) >> product.groups.run_shift));
  }
}

__device__ void run_wider_block(const streaming::Plan& plan, void* memory, Stamp stamp) {
  const auto run = [&]<class Operand>(Operand /*format*/) {
    auto* ring = static_cast<Chunk*>(memory);
    if (plan.list.gemm.gated()) return streaming::run_block<Operand, true>(plan, ring, stamp);
    streaming::run_block<Operand, false>(plan, ring, stamp);
  };
  plan.list.gemm.format() == Format::kBf16 ? run(Bf16Operand{}) : run(Fp8Operand{});
}

struct Division {
  int splitters;  // So many consecutive warps share the same weight rows.
  int successor;  // The distance to the item for prefetch_for(); 0 for none.
};

template <class Codes>
__global__ __launch_bounds__(
    kMaxWarps* kWarpSize,
    kWarpsPerMultiprocessor /
        kMaxWarps) void four_bit_streaming(const __grid_constant__ WorkList list,
                                           const __grid_constant__ streaming::Plan wider,
                                           Division division, Stamp stamp) {
  extern __shared__ __align__(512) Stage stages[];
  const int item = blockIdx.x - wider.list.dense_items;
  if (item < 0) return run_wider_block(wider, stages, stamp);
  if (!list.gemm.gated()) let_next_kernel_start();
  LateEntry entry{stamp};
  if (list.needs_routing() && item >= list.dense_items) entry.enter();
  const WorkItem work = list[item];
  if (work.rows == 0) return entry.enter();
  WarpProduct<Codes> warp(list, work, division.splitters, stages);
  if (division.successor > 0 && threadIdx.x < kWarpSize) {
    prefetch_for<Codes>(list, item + division.successor);
  }
  entry.enter();

  const Product& product = list.product_of(work);
  // Lanes past the last row repeat it, into sums that are never stored.
  const int64_t row = list.source_row(work, min(lane() / 4, work.rows - 1));
  warp.run(static_cast<const bf16*>(product.in) + row * product.k);
  __syncthreads();
  store_totals(stages, list, work, division.splitters);
}

}  // namespace

void run_four_bit_streaming(const Context& context, const GroupedGemm& both) {
  GroupedGemm gemm = both;
  GroupedGemm shared{.epilogue = both.epilogue,
                     .dense = both.dense,
                     .upcoming = both.upcoming,
                     .upcoming_bytes = both.upcoming_bytes};
  if (!is_four_bit(both.dense.format)) std::swap(shared.dense_rows, gemm.dense_rows);
  // Most blocks are routed ones, if there are any.
  const int chunks = ceil_div(gemm.max_tiles > 0 ? gemm.routed.k : gemm.dense.k, kChunkCols);
  const int room = kWarpsPerMultiprocessor * context.multiprocessors;
  const int cols = warp_cols(gemm.gated());
  const int warp_items = WorkList(gemm, kStreamingTileRows, cols).max_items();
  // More splitters fill the GPU where work is scarce, and fewer fill their rings.
  const auto suits = [&](int splitters) {
    const bool scarce = context.program.deterministic || warp_items * splitters <= room;
    return scarce ? splitters <= chunks : splitters < kMaxWarps && splitters * kDepth <= chunks;
  };
  int splitters = kMaxWarps;
  while (splitters > 1 && !suits(splitters)) splitters /= 2;
  const int warps = std::max(splitters, kMaxWarps / 2);
  const WorkList list(gemm, kStreamingTileRows, warps / splitters * cols);
  const int longest = std::max(gemm.dense_rows > 0 ? gemm.dense.k : 0, gemm.routed.k);
  const int depth = std::min<int>(kDepth, ceil_div(longest, splitters * kChunkCols));
  const bool short_rows = !gemm.gated() && chunks < splitters * kDepth;
  auto* kernel = visit_codes(
      gemm.format(), []<class Codes>(Codes /*format*/) { return &four_bit_streaming<Codes>; });
  const streaming::Plan wider = streaming::make_plan(context, shared, warps);
  const int bytes = std::max(wider.ring_bytes, depth * warps * int{sizeof(Stage)});
  launch(context, kernel,
         {dim3(wider.list.dense_items + list.max_items()), dim3(warps * kWarpSize), bytes}, list,
         wider, Division{splitters, short_rows ? room / warps : 0}, context.stamp);
}

}  // namespace lockstep::cuda
