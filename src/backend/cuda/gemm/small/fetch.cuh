#pragma once

#include "backend/cuda/gemm/small/multiply.cuh"
#include "backend/cuda/gemm/work.cuh"

// What a block of small_gemm() works on, and the two warps that fill its stages.
namespace lockstep::cuda::small {

inline constexpr int kMostStages = 16;

// What differs between the products of a launch.
struct Job {
  CUtensorMap weights;
  WorkList list;
  int stages;
  int stage_bytes;
};

struct Plan {
  CUtensorMap input;  // For tiles of kMostTileRows.
  Job jobs[kMostProducts];
  int first_clusters;  // Across the first job's columns.
  int steps;           // Of a part of k.
  int longer_parts;    // The first ones, which have one more.
  int inbox_offset;    // In shared memory.
  int barriers_offset;
  int pace;  // Clock cycles from one step's early request to the next.
};

struct Barriers {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
  Barrier entered;
  Barrier arrived;  // For the Reduction.
};

// The grid is [parts of k, panels of both jobs, tiles of rows].
template <int kRows>
struct Block {
  static constexpr int kInputTileBytes = kRows * kTileRowBytes;
  // Each request to the copy engine holds its warp up, so the lanes themselves copy small tiles.
  static constexpr bool kLanesCopy = kRows < kMostTileRows;

  const Job& job;
  const Product& product;
  int first_row;
  int first_col;
  int first_step;
  int steps;
  int stages;
  int stage_bytes;
  uint32_t ring;
  uint32_t inbox;
  Barriers& barriers;

  __device__ Block(const Plan& plan, uint32_t memory)
      : job(plan.jobs[blockIdx.y < plan.first_clusters ? 0 : 1]),
        product(job.list.gemm.dense),
        first_row(blockIdx.z * kRows),
        first_col((blockIdx.y - (blockIdx.y < plan.first_clusters ? 0 : plan.first_clusters)) *
                  kPanelRows),
        first_step(blockIdx.x * plan.steps + min(blockIdx.x, plan.longer_parts)),
        steps(settled(plan.steps + (blockIdx.x < plan.longer_parts))),
        stages(settled(job.stages)),
        stage_bytes(settled(job.stage_bytes)),
        ring(settled(memory)),
        inbox(settled(memory + plan.inbox_offset)),
        barriers(at_shared<Barriers>(settled(memory + plan.barriers_offset))) {}

  __device__ int rows() const { return job.list.gemm.dense_rows - first_row; }
  __device__ int weight_row(int panel) const { return first_col + panel * product.n; }
  __device__ uint32_t address_of(int stage) const { return ring + stage * stage_bytes; }
};

// One lane calls it. A burst of requests would queue ahead of the loads of the kernels that still
// run, so until the block has entered the op they keep memory's pace. If there is time, what the
// stages cannot hold goes into L2.
template <int kRows>
__device__ void fetch_weights(const Plan& plan, const Block<kRows>& block, Stamp stamp) {
  const int tiles = weight_size(block.product);
  const int panels = panels_of(block.job.list.gemm);
  const auto for_tiles = [&](int step, auto visit) {
    const int col = (block.first_step + step) * kScaleCols;
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      visit(panel * tiles, block.weight_row(panel), col);
      if (tiles > 1) visit(panel * tiles + 1, block.weight_row(panel), col + kTileCols);
    }
  };
  const auto fetch = [&](int step, int stage) {
    Barrier& full = block.barriers.full[stage];
    full.arrive_expecting(panels * tiles * kPanelTileBytes);
    for_tiles(step, [&](int tile, int row, int col) {
      copy_tile(block.address_of(stage) + 2 * block.kInputTileBytes + tile * kPanelTileBytes,
                block.job.weights, row, col, full,
                gridDim.z == 1 ? L2Hint::kEvictFirst : L2Hint::kNormal);
    });
  };
  const auto has_entered = [&] { return has_passed(block.barriers.entered, 0); };
  int64_t due = clock64();
#pragma unroll 1
  for (int step = 0; step < block.steps; ++step, due += plan.pace) {
    while (clock64() < due && !has_entered()) __nanosleep(40);
    if (step < block.stages) {
      fetch(step, step);
      continue;
    }
    if (has_entered()) break;
    for_tiles(step, [&](int /*tile*/, int row, int col) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(
              &block.job.weights),
          "r"(col), "r"(row), "l"(static_cast<uint64_t>(L2Hint::kEvictFirst)));
    });
  }
  begin_work(stamp);
  StageCursor cursor;
#pragma unroll 1
  for (int step = block.stages; step < block.steps; ++step, cursor.advance(block.stages)) {
    block.barriers.empty[cursor.stage].wait(cursor.parity);
    fetch(step, cursor.stage);
  }
}

// A lane takes one piece of every other row. Rows past the last stay as they are, since nothing
// stores their sums.
template <int kRows>
__device__ void fetch_input(const Plan& plan, const Block<kRows>& block, Stamp stamp) {
  const Product& product = block.product;
  const int first_col = block.first_step * kScaleCols;
  int col = settled(block.first_col / block.job.list.slice_cols * product.k + first_col);
  const int piece = lane() % 16;
  const int stride = settled(product.in_cols());
  const int rows = settled_in_lane(block.rows() - lane() / 16);
  const uint32_t place =
      settled_in_lane(piece / 8 * block.kInputTileBytes + offset_of(lane() / 16, piece % 8));
  int cols = settled_in_lane(product.k - first_col - piece * 8);
  const bf16* source = static_cast<const bf16*>(product.in) +
                       settled_in_lane((block.first_row + lane() / 16) * stride + col + piece * 8);
  begin_work(stamp);
  StageCursor cursor{0, 1};
#pragma unroll 1
  for (int step = 0; step < block.steps; ++step, cursor.advance(block.stages)) {
    if (step >= block.stages) block.barriers.empty[cursor.stage].wait(cursor.parity);
    const uint32_t stage = block.address_of(cursor.stage);
    Barrier& full = block.barriers.full[cursor.stage];
    if constexpr (Block<kRows>::kLanesCopy) {
#pragma unroll
      for (int row = 0; row < kRows; row += 2) {
        if (row >= rows) continue;
        copy_async(stage + (place ^ row % 8 * 16) + row * kTileRowBytes, source + row * stride,
                   cols > 0);
      }
      full.arrive_after_copies();
    } else if (elect_one()) {
      full.arrive_expecting(2 * block.kInputTileBytes);
      copy_tile(stage, plan.input, block.first_row, col, full);
      copy_tile(stage + block.kInputTileBytes, plan.input, block.first_row, col + kTileCols, full);
    }
    source += kScaleCols;
    col += kScaleCols;
    cols -= kScaleCols;
  }
  commit_copies();
  wait_for_copies<0>();
}

}  // namespace lockstep::cuda::small
