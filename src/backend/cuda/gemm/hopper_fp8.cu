#include <algorithm>

#include "backend/cuda/gemm/quantise.h"
#include "backend/cuda/gemm/wgmma.cuh"
#include "backend/cuda/gemm/work.cuh"
#include "backend/cuda/launch.cuh"

// A persistent block multiplies a tile of quantised input by two panels of FP8 weights: gate and
// up, or adjacent rows. Each panel lies within one block of scales. Three warps fetch weights,
// input and scales. Two warpgroups take 64 rows of the tile each; they multiply 128 columns at a
// time on the tensor cores, and add the scaled result to their sums in float32.
namespace lockstep::cuda {
namespace {

constexpr int kConsumers = 2;
constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
constexpr int kConsumerRows = kHopperFp8TileRows / kConsumers;
constexpr int kWarpRows = 16;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
constexpr int kMaxPanelRows = 128;
constexpr int kInputRowsPerCopy = 32;
constexpr int kMaxStages = 24;
constexpr int kMostSharedBytes = 227 << 10;
static_assert(kScaleCols == kTileRowBytes);

// What a stage holds besides its matrices.
struct Header {
  Barrier full;
  Barrier empty;
  float weight_scales[2];
  float input_scales[kHopperFp8TileRows];
  Work work;  // Set in the first stage of each item.
};

// Output on its way to the copy engine. Each warp of the consumers has two.
using Outbox = bf16[kWarpRows][kTileCols];

struct Operands {
  CUtensorMap weights;
  CUtensorMap input;
  CUtensorMap output;
  Quantised quantised;
};

// Shared memory holds the stages' input and panels, then the outboxes, then the headers. A
// warpgroup may read past a short input, which only feeds rows that it does not store.
struct Plan {
  WorkList list;
  int stages = 0;
  int input_bytes = 0;
  int stage_bytes = 0;
  int outbox_bytes = 0;
  Operands dense{};
  Operands routed{};
};

// Narrower panels make too little output to need the copy engine.
constexpr bool has_outboxes(int panel_rows) {
  return panel_rows >= kTileCols;
}

#if LOCKSTEP_HOPPER

extern __shared__ __align__(kTileAlignment) std::byte memory[];

__device__ int lane() {
  return threadIdx.x % kWarpSize;
}

__device__ int uniform(int value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

__device__ Header& header_of(const Plan& plan, int stage) {
  return reinterpret_cast<Header*>(memory + plan.stages * plan.stage_bytes +
                                   plan.outbox_bytes)[stage];
}

__device__ uint32_t input_of(const Plan& plan, int stage) {
  return shared_address(memory) + stage * plan.stage_bytes;
}

__device__ int steps_of(const Product& product) {
  return (product.k + kScaleCols - 1) / kScaleCols;
}

// An item, as the warps that fetch see it.
template <int kPanelRows>
struct Item {
  Work work;
  const Product& product;
  const Operands& operands;
  int second_panel;  // Its distance from the first, in rows; 0 if it is past the last column.

  __device__ Item(const Plan& plan, int index)
      : work(plan.list[index]),
        product(plan.list.product_of(work)),
        operands(work.routed ? plan.routed : plan.dense),
        second_panel(plan.list.gemm.gated()                    ? product.n
                     : work.first_col + kPanelRows < product.n ? kPanelRows
                                                               : 0) {}

  __device__ void fetch_weights(const Plan& plan, int step, int stage) const {
    constexpr int kBytes = kPanelRows * kTileRowBytes;
    // Tiles are cut evenly, so one this short is the only one that reads its expert's weights.
    const bool alone =
        work.routed ? work.rows <= kHopperFp8TileRows / 3 : plan.list.dense_tiles == 1;
    const Reuse reuse = alone ? Reuse::kNone : Reuse::kNormal;
    const uint32_t place = input_of(plan, stage) + plan.input_bytes;
    Barrier& full = header_of(plan, stage).full;
    full.arrive_expecting(second_panel != 0 ? 2 * kBytes : kBytes);
    copy_tile(place, operands.weights, work.weight_row, step * kScaleCols, full, reuse);
    if (second_panel == 0) return;
    copy_tile(place + kBytes, operands.weights, work.weight_row + second_panel, step * kScaleCols,
              full, reuse);
  }

  __device__ void fetch_input(const Plan& plan, int step, int stage) const {
    Header& header = header_of(plan, stage);
    if (step == 0) header.work = work;
    const int copies = (work.rows + kInputRowsPerCopy - 1) / kInputRowsPerCopy;
    header.full.arrive_expecting(copies * kInputRowsPerCopy * kTileRowBytes);
#pragma unroll 1
    for (int row = 0; row < work.rows; row += kInputRowsPerCopy) {
      copy_tile(input_of(plan, stage) + row * kTileRowBytes, operands.input, work.first_row + row,
                step * kScaleCols, header.full);
    }
  }

  __device__ void fetch_scales(const Plan& plan, int step, int stage) const {
    const auto copy = [](float& to, const float* from) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&to)), "l"(from)
                   : "memory");
    };
    Header& header = header_of(plan, stage);
    if (lane() < 2) {
      copy(header.weight_scales[lane()],
           product.scales.of_row(work.weight_row + lane() * second_panel) + step);
    }
    const Quantised& input = operands.quantised;
    const float* scales = input.scales + int64_t{step} * input.rows + work.first_row + lane();
#pragma unroll
    for (int row = 0; row < kHopperFp8TileRows; row += kWarpSize) {
      if (row + lane() < work.rows) copy(header.input_scales[row + lane()], scales + row);
    }
    header.full.arrive_after_copies();
  }
};

// Calls fetch(item, step, stage) for all this block's steps but the first `done`, as their stages
// come free. Then it arrives at one more stage, whose work has no rows.
template <int kPanelRows, class Fetch>
__device__ void produce(const Plan& plan, int done, const Fetch& fetch) {
  StageCursor cursor;
  for (int index = blockIdx.x;; index += gridDim.x) {
    const Item<kPanelRows> item(plan, index);
    if (item.work.rows == 0) break;
#pragma unroll 1
    for (int step = 0; step < steps_of(item.product); ++step, cursor.advance(plan.stages)) {
      if (step < done) continue;
      header_of(plan, cursor.stage).empty.wait(cursor.parity ^ 1);
      fetch(item, step, cursor.stage);
    }
    done = 0;
  }
  Header& last = header_of(plan, cursor.stage);
  last.empty.wait(cursor.parity ^ 1);
  if (threadIdx.x == 0) last.work.rows = 0;
  commit_copies();
  wait_for_copies<0>();
  last.full.arrive();
}

// The weights of a dense product can be fetched while the kernel before still runs.
template <int kPanelRows>
__device__ int fetch_early(const Plan& plan) {
  if (blockIdx.x >= plan.list.dense_items) return 0;
  const Item<kPanelRows> item(plan, blockIdx.x);
  const int steps = min(plan.stages, steps_of(item.product));
#pragma unroll 1
  for (int step = 0; step < steps; ++step) item.fetch_weights(plan, step, step);
  return steps;
}

template <int kPanelRows>
__device__ void produce(const Plan& plan, int early_steps) {
  using Fetched = const Item<kPanelRows>&;
  if (threadIdx.x == 0) {
    produce<kPanelRows>(
        plan, 0, [&](Fetched item, int step, int stage) { item.fetch_input(plan, step, stage); });
  } else if (threadIdx.x == kWarpSize) {
    produce<kPanelRows>(plan, early_steps, [&](Fetched item, int step, int stage) {
      item.fetch_weights(plan, step, stage);
    });
  } else if (threadIdx.x / kWarpSize == 2) {
    produce<kPanelRows>(
        plan, 0, [&](Fetched item, int step, int stage) { item.fetch_scales(plan, step, stage); });
  }
}

// Counted from the first of the consumers.
__device__ int consumer_warp() {
  return (threadIdx.x - kWarpgroupSize) / kWarpSize;
}

// Each warp of the consumers calls it once it has done with a stage.
__device__ void release(Header& header) {
  __syncwarp();
  if (lane() == 0) header.empty.arrive();
}

// Starts partial = input * weights^T for each stage, given its address and their offsets in it.
template <int kSteps, int kCount>
__device__ __forceinline__ void start_products(float (&partial)[kSteps][kCount],
                                               const uint32_t (&stages)[kSteps], int input,
                                               int weights) {
  for (auto& one : partial) pin_registers(one);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kSteps * kTileRowBytes / 32; ++i) {
    const uint32_t a = (stages[i % kSteps] + input) / 16 + i / kSteps * 2;
    const uint32_t b = (stages[i % kSteps] + weights) / 16 + i / kSteps * 2;
    if (i < kSteps) {
      wgmma_fp8<0>(partial[i % kSteps], a, b);
    } else {
      wgmma_fp8<1>(partial[i % kSteps], a, b);
    }
  }
  wgmma_commit();
}

// Adds `rounds` times kSteps stages to `sums`, each in kPasses instructions of at most 128 weight
// rows. Each four sums are a warp's 16 rows by 8 columns, laid out as in mma_16x8x16.
template <int kPanelRows, int kPasses, int kSteps>
__device__ __forceinline__ void multiply(const Plan& plan, StageCursor& cursor, int rounds,
                                         float (&sums)[kPanelRows]) {
  constexpr int kPassCols = std::min(2 * kPanelRows, int{kMaxPanelRows});
  const int input_offset = uniform(consumer_warp() / 4) * kConsumerRows * kTileRowBytes;
  const int row = consumer_warp() * kWarpRows + lane() / 4;
  float partial[kSteps][kPassCols / 2] = {};
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    Header* headers[kSteps];
    uint32_t stages[kSteps];
    float scales[kSteps][2][2];  // By panel, for this thread's upper and lower row.
#pragma unroll
    for (int s = 0; s < kSteps; ++s, cursor.advance(plan.stages)) {
      headers[s] = &header_of(plan, cursor.stage);
      headers[s]->full.wait(cursor.parity);
      stages[s] = uniform(input_of(plan, cursor.stage));
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      start_products(partial, stages, input_offset,
                     plan.input_bytes + pass * kPassCols * kTileRowBytes);
#pragma unroll
      for (int i = 0; pass == 0 && i < 4 * kSteps; ++i) {
        const Header& header = *headers[i / 4];
        scales[i / 4][i / 2 % 2][i % 2] =
            header.weight_scales[i / 2 % 2] * header.input_scales[row + i % 2 * 8];
      }
      wgmma_wait<0>();
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        pin_registers(partial[s]);
        if (pass == kPasses - 1) release(*headers[s]);
#pragma unroll
        for (int i = 0; i < kPassCols / 2; ++i) {
          const int place = pass * kPassCols / 2 + i;
          sums[place] += scales[s][place / (kPanelRows / 2)][i / 2 % 2] * partial[s][i];
        }
      }
    }
  }
}

template <int kPanelRows>
__device__ __forceinline__ void multiply(const Plan& plan, StageCursor& cursor, int steps,
                                         bool both_panels, float (&sums)[kPanelRows]) {
  if constexpr (kPanelRows == kMaxPanelRows) {
    if (both_panels) return multiply<kPanelRows, 2, 1>(plan, cursor, steps, sums);
  } else if constexpr (kPanelRows < kMaxPanelRows / 2) {
    // Narrow instructions are bound by their latency, which two steps can share.
    multiply<kPanelRows, 1, 2>(plan, cursor, steps / 2, sums);
    steps %= 2;
  }
  multiply<kPanelRows, 1, 1>(plan, cursor, steps, sums);
}

// For a warp that has all its rows. `turn` counts the outboxes that it has sent.
template <int kCount>
__device__ __forceinline__ void send(const Plan& plan, const float (&sums)[kCount],
                                     const Work& work, int cols, int& turn) {
  const CUtensorMap& map = work.routed ? plan.routed.output : plan.dense.output;
#pragma unroll
  for (int first = 0; first < 2 * kCount; first += kTileCols) {
    if (first >= cols) break;
    const uint32_t outbox =
        input_of(plan, plan.stages) + (2 * consumer_warp() + turn++ % 2) * sizeof(Outbox);
    wait_for_tile_stores<1>();
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < kTileCols / 8; chunk += 2) {
      const float* four = sums + first / 2 + 4 * chunk;
      store_matrices(
          outbox + lane() % kWarpRows * kTileRowBytes + ((chunk + lane() / 16) ^ lane() % 8) * 16,
          {pack_bf16(four[0], four[1]), pack_bf16(four[2], four[3]), pack_bf16(four[4], four[5]),
           pack_bf16(four[6], four[7])});
    }
    fence_async_proxy();
    __syncwarp();
    if (lane() == 0) {
      store_tile(outbox, map, work.first_row + consumer_warp() * kWarpRows, work.first_col + first);
    }
  }
}

// `Pair` holds two elements of the output.
template <class Pair, int kCount>
__device__ __forceinline__ void store(const Product& product, const float (&sums)[kCount],
                                      const Work& work, int cols) {
  const int row = consumer_warp() * kWarpRows + lane() / 4;
  Pair* upper = static_cast<Pair*>(product.out) +
                (int64_t{work.first_row + row} * product.n + work.first_col) / 2 + lane() % 4;
  Pair* const rows[2] = {upper, upper + 4 * product.n};
  const int row_cols[2] = {row < work.rows ? cols : 0, row + 8 < work.rows ? cols : 0};
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    if (i / 4 * 8 >= row_cols[i / 2 % 2]) continue;
    if constexpr (sizeof(Pair) == sizeof(float2)) {
      __stcg(rows[i / 2 % 2] + i / 4 * 4, float2{sums[i], sums[i + 1]});
    } else {
      __stcg(rows[i / 2 % 2] + i / 4 * 4, pack_bf16(sums[i], sums[i + 1]));
    }
  }
}

template <int kPanelRows>
__device__ __forceinline__ void finish(const Plan& plan, float (&sums)[kPanelRows],
                                       const Work& work, int cols, int& turn) {
  const Product& product = plan.list.product_of(work);
  const int rows = work.rows - consumer_warp() * kWarpRows;
  if (rows <= 0) return;
  if (plan.list.gemm.epilogue == Epilogue::kStoreFloat)
    return store<float2>(product, sums, work, cols);
  if (plan.list.gemm.gated()) {
#pragma unroll
    for (int i = 0; i < kPanelRows / 2; ++i) sums[i] = gate(sums[i], sums[kPanelRows / 2 + i]);
  }
  if constexpr (has_outboxes(kPanelRows)) {
    if (rows >= kWarpRows) return send(plan, sums, work, cols, turn);
  }
  store<uint32_t>(product, sums, work, cols);
}

template <int kPanelRows>
__device__ void consume(const Plan& plan) {
  const WorkList& list = plan.list;
  StageCursor cursor;
  for (int turn = 0;;) {
    header_of(plan, cursor.stage).full.wait(cursor.parity);
    const Work work = header_of(plan, cursor.stage).work;
    if (uniform(work.rows) == 0) break;
    const int steps = uniform(steps_of(list.product_of(work)));
    if (uniform(work.rows <= consumer_warp() / 4 * kConsumerRows)) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, cursor.advance(plan.stages)) {
        header_of(plan, cursor.stage).full.wait(cursor.parity);
        release(header_of(plan, cursor.stage));
      }
      continue;
    }

    const int cols = uniform(min(list.item_cols, list.product_of(work).n - work.first_col));
    float sums[kPanelRows] = {};
    multiply(plan, cursor, steps, list.gemm.gated() || cols > kPanelRows, sums);
    finish(plan, sums, work, cols, turn);
  }
  wait_for_tile_stores<0>();
}

#endif

template <int kPanelRows>
__global__ __launch_bounds__(kThreads, 1) void hopper_fp8_gemm(const __grid_constant__ Plan plan,
                                                               Stamp stamp) {
#if LOCKSTEP_HOPPER
  if (threadIdx.x < plan.stages) {
    header_of(plan, threadIdx.x).full.init(2 + kWarpSize);
    header_of(plan, threadIdx.x).empty.init(kConsumerWarps);
    fence_async_proxy();
  }
  __syncthreads();
  const int early_steps = threadIdx.x == kWarpSize ? fetch_early<kPanelRows>(plan) : 0;
  enter_op(stamp);
  if (uniform(threadIdx.x / kWarpgroupSize) == 0) {
    if constexpr (kPanelRows == kMaxPanelRows) shrink_registers<40>();
    produce<kPanelRows>(plan, early_steps);
  } else {
    if constexpr (kPanelRows == kMaxPanelRows) grow_registers<232>();
    consume<kPanelRows>(plan);
  }
#else
  __trap();
#endif
}

struct Shape {
  int tile_rows;  // Of the dense product.
  int panel_rows;
};

WorkList list_of(const GroupedGemm& gemm, const Shape& shape) {
  return {gemm, shape.tile_rows, gemm.gated() ? shape.panel_rows : 2 * shape.panel_rows};
}

// The most rows that a panel can have without ever crossing from one block of scales to the next.
int tallest_panel(const Product& product, bool stacked) {
  const int block_rows = 1 << product.scales.row_shift;
  return stacked ? std::min(block_rows, product.n & -product.n) : block_rows;
}

// Small items keep every multiprocessor busy, and large ones fetch less. Chooses the shape with
// which the busiest block fetches least.
Shape choose_shape(const GroupedGemm& gemm, int multiprocessors) {
  constexpr int kStepCost = 48;  // What a step takes beside its fetching, in rows.
  int tallest = kMaxPanelRows;
  if (gemm.dense_rows > 0) tallest = tallest_panel(gemm.dense, gemm.gated());
  int routed_tiles = 0;  // A guess: only the device knows.
  int routed_rows = 0;
  if (gemm.max_tiles > 0) {
    tallest = std::min(tallest, tallest_panel(gemm.routed, true));
    routed_tiles = std::max<int>(std::min(gemm.experts, gemm.max_places),
                                 ceil_div(gemm.tokens, kHopperFp8TileRows));
    routed_rows = std::min(kHopperFp8TileRows, gemm.max_places / routed_tiles);
  }
  Shape best{};
  int64_t least = INT64_MAX;
  for (const int tile_rows : {kHopperFp8TileRows, kConsumerRows}) {
    for (int panel_rows = tallest; panel_rows >= 8; panel_rows /= 2) {
      const WorkList list = list_of(gemm, {tile_rows, panel_rows});
      const int64_t items = list.dense_items + routed_tiles * list.items_per_tile;
      const int64_t cost =
          ceil_div(items, multiprocessors) *
          (2 * panel_rows + std::max(list.dense_tile_rows, routed_rows) + kStepCost);
      if (cost >= least) continue;
      least = cost;
      best = {tile_rows, panel_rows};
    }
  }
  return best;
}

Operands operands_of(const Product& product, int rows, int64_t weight_rows, int panel_rows) {
  const Quantised input = quantised_input(product, rows);
  const int k = product.k;
  return {make_tensor_map(product.weights, weight_rows, k, k, panel_rows, DType::kF8E4M3),
          make_tensor_map(input.values, rows, k, k, kInputRowsPerCopy, DType::kF8E4M3),
          make_tensor_map(product.out, rows, product.n, product.n, kWarpRows), input};
}

auto* kernel_for(int panel_rows) {
  switch (panel_rows) {
    case 8:
      return hopper_fp8_gemm<8>;
    case 16:
      return hopper_fp8_gemm<16>;
    case 32:
      return hopper_fp8_gemm<32>;
    case 64:
      return hopper_fp8_gemm<64>;
    default:
      return hopper_fp8_gemm<kMaxPanelRows>;
  }
}

}  // namespace

void run_hopper_fp8(const Context& context, const GroupedGemm& gemm) {
  quantise_inputs(context, gemm);
  const Shape shape = choose_shape(gemm, context.multiprocessors);
  Plan plan{list_of(gemm, shape)};
  const int64_t halves = gemm.gated() ? 2 : 1;
  int input_rows = plan.list.dense_tile_rows;
  if (gemm.dense_rows > 0) {
    plan.dense = operands_of(gemm.dense, gemm.dense_rows, halves * gemm.dense.n, shape.panel_rows);
  }
  if (gemm.max_tiles > 0) {
    plan.routed = operands_of(gemm.routed, gemm.max_places, halves * gemm.experts * gemm.routed.n,
                              shape.panel_rows);
    input_rows = std::max(input_rows, std::min(gemm.max_places, kHopperFp8TileRows));
  }
  plan.input_bytes = round_up(input_rows, kInputRowsPerCopy) * kTileRowBytes;
  plan.stage_bytes = plan.input_bytes + 2 * shape.panel_rows * kTileRowBytes;
  plan.outbox_bytes = has_outboxes(shape.panel_rows) ? 2 * kConsumerWarps * sizeof(Outbox) : 0;
  const int bytes_each = plan.stage_bytes + static_cast<int>(sizeof(Header));
  plan.stages = std::min(kMaxStages, (kMostSharedBytes - plan.outbox_bytes) / bytes_each);
  const int blocks = std::min(context.multiprocessors, plan.list.max_items());
  launch(context, kernel_for(shape.panel_rows),
         {dim3(blocks), dim3(kThreads), plan.stages * bytes_each + plan.outbox_bytes}, plan,
         context.stamp);
}

}  // namespace lockstep::cuda
