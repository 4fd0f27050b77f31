#pragma once

#include "backend/cuda/gemm/four_bit/stages.cuh"
#include "backend/cuda/gemm/wgmma.cuh"
#include "backend/cuda/launch.cuh"

// The warps that fill the stages: one with weights, and the others with input. They wait for none
// of their copies, so the whole ring can be on its way at once. Past the end of k the input and the
// scales are zero. What a stage holds for rows past the last of either operand goes only into sums
// that are never stored.
namespace lockstep::cuda::four_bit {

inline constexpr int kGatheringThreads = 2 * kWarpSize;

#if __CUDA_ARCH__ >= 900
// One lane `arrives`: that which has written the share.
template <class Codes>
__device__ void request_weights(const Plan& plan, const WorkItem& work, int step, Stage& stage,
                                bool arrives) {
  constexpr int kScaleBytes = sizeof(typename Codes::Scale);
  const Maps& maps = plan.maps_of(work);
  const int half_groups = kHalfRows * plan.step_groups;
  const int first_group = (step * kStepRuns >> plan.run_shift) * kBandRows;
  const L2Hint reuse = work.alone ? L2Hint::kEvictFirst : L2Hint::kNormal;
  if (arrives) {
    stage.full.arrive_expecting(sizeof(stage.codes) +
                                2 * half_groups * (kScaleBytes + plan.has_zero_points));
  }
  __syncwarp();
  if (!elect_one()) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = work.weight_row +
                    half * (plan.list.gemm.gated() ? plan.list.product_of(work).n : kHalfRows);
    copy_tile(shared_address(stage.codes[half * kHalfRows]), maps.codes, row,
              step * sizeof(stage.codes[0]), stage.full, reuse);
    copy_tile(shared_address(stage.scales + half * half_groups * kScaleBytes), maps.scales,
              row / kBandRows, first_group * kScaleBytes, stage.full, reuse);
    if (!plan.has_zero_points) continue;
    copy_tile(shared_address(stage.zero_points + half * half_groups), maps.zero_points,
              row / kBandRows, first_group, stage.full, reuse);
  }
}
#else
// Copies a step's part of the scales or of the zero points, in pieces of 16 bytes.
template <class Value>
__device__ void request_groups(const Plan& plan, const WorkItem& work, int step, const Value* from,
                               void* to) {
  constexpr int kPiece = 16 / sizeof(Value);
  const Product& product = plan.list.product_of(work);
  const int band_values = kBandRows * plan.step_groups;
  for (int i = lane() * kPiece; i < kFourBitPanelRows * plan.step_groups; i += kWarpSize * kPiece) {
    const int row = plan.list.weight_row(work, i / band_values * kBandRows + i % kBandRows);
    const int run = step * kStepRuns + (i % band_values / kBandRows << plan.run_shift);
    copy_async(shared_address(static_cast<Value*>(to) + i),
               from + product.groups.place(row, run, product.k), run * kRunCols < product.k);
  }
}

template <class Codes>
__device__ void request_weights(const Plan& plan, const WorkItem& work, int step, Stage& stage,
                                bool arrives) {
  const Product& product = plan.list.product_of(work);
  const int runs = product.k / kRunCols;
  const int run = step * kStepRuns + lane() % kStepRuns;
  for (int row = lane() / kStepRuns; row < kFourBitPanelRows; row += kWarpSize / kStepRuns) {
    copy_async(shared_address(&stage.codes[row][place_of_run(row, lane() % kStepRuns)]),
               static_cast<const uint4*>(product.weights) +
                   int64_t{plan.list.weight_row(work, row)} * runs + run,
               run < runs);
  }
  const GroupScales& groups = product.groups;
  request_groups(plan, work, step, static_cast<const Codes::Scale*>(groups.values), stage.scales);
  if (plan.has_zero_points) request_groups(plan, work, step, groups.zero_points, stage.zero_points);
  stage.full.await_copies();
  __syncwarp();
  if (arrives) stage.full.arrive();
}
#endif

__device__ inline void request_tensor_scales(const Plan& plan, const WorkItem& work, Stage& stage) {
  const BlockScales& scales = plan.list.product_of(work).scales;
#pragma unroll
  for (int row = lane(), i = 0; i < kFourBitPanelRows / kWarpSize; ++i, row += kWarpSize) {
    copy_float_async(shared_address(stage.tensor_scales + row),
                     scales.of_row(plan.list.weight_row(work, row)));
  }
  stage.full.await_copies();
}

// Unless it needs the routing, it fills the ring before it enters the op. It ends with one more
// stage, whose share has no steps.
template <class Codes>
__device__ void fetch_weights(const Plan& plan, Stamp stamp) {
  LateEntry entry{stamp};
  if (plan.list.needs_routing()) entry.enter();
  Ring ring{plan, 0, 1};
  for_shares(plan, [&](const Share& share, const Share& own, bool owns) {
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, ring.advance()) {
      if (ring.parity == 0) entry.enter();
      Stage& stage = ring.stage();
      stage.empty.wait(ring.parity);
      const bool last = i == share.steps - 1;
      if (owns && (i == 0 || last)) stage.share = own;
      if (std::is_same_v<Codes, Nvfp4> && last) request_tensor_scales(plan, share.work, stage);
      __syncwarp();
      request_weights<Codes>(plan, share.work, share.first_step + i, stage, owns);
    }
  });
  entry.enter();
  ring.stage().empty.wait(ring.parity);
  if (lane() != 0) return;
  ring.stage().share.steps = 0;
  ring.stage().full.arrive();
  ring.stage().full.arrive();
}

// For kGatheringThreads threads, of which eight take a row at a time.
template <int kTileRows>
__device__ void gather_input(const Plan& plan, int thread) {
  constexpr int kRowsAtOnce = kGatheringThreads / 8;
  Ring ring{plan, 0, 1};
  for_shares(plan, [&](const Share& share, const auto&... /*others*/) {
    const Product& product = plan.list.product_of(share.work);
    const int rows = share.work.rows - thread / 8;
    int sources[kTileRows / kRowsAtOnce];
#pragma unroll
    for (int down = 0; down < kTileRows; down += kRowsAtOnce) {
      sources[down / kRowsAtOnce] =
          down < rows ? plan.list.source_row(share.work, down + thread / 8) : 0;
    }
    const int row_bytes = product.k * sizeof(bf16);
    int col = share.first_step * kStepCols + thread % 8 * 8;
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, col += kStepCols, ring.advance()) {
      const auto* first =
          reinterpret_cast<const std::byte*>(static_cast<const bf16*>(product.in) + col);
      const uint32_t place = ring.input(0).at(thread / 8, thread % 8 * 8);
      ring.stage().empty.wait(ring.parity);
#pragma unroll
      for (int down = 0; down < kTileRows; down += kRowsAtOnce) {
        if (down >= rows) break;
        // The compiler would keep each product, in twice the registers.
        const std::byte* source;
        asm volatile("mad.wide.s32 %0, %1, %2, %3;"
                     : "=l"(source)
                     : "r"(sources[down / kRowsAtOnce]), "r"(row_bytes), "l"(first));
#pragma unroll
        for (int across = 0; across < kStepCols; across += kPanelCols) {
          copy_async(place + down * kTileRowBytes + across / kPanelCols * plan.panel_bytes,
                     source + across * sizeof(bf16), col + across < product.k);
        }
      }
      ring.stage().gathered.arrive_after_copies();
    }
  });
}

// wgmma may read what threads have copied only after a fence, which would slow every consumer.
__device__ inline void publish_input(const Plan& plan) {
  Ring ring{plan};
  for_shares(plan, [&](const Share& share, const auto&... /*others*/) {
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, ring.advance()) {
      ring.stage().gathered.wait(ring.parity);
#if LOCKSTEP_HOPPER
      fence_async_proxy();
#endif
      __syncwarp();
      if (lane() == 0) ring.stage().full.arrive();
    }
  });
}

#if __CUDA_ARCH__ >= 900
__device__ inline void copy_input(const Plan& plan) {
  Ring ring{plan, 0, 1};
  for_shares(plan, [&](const Share& share, const auto&... /*others*/) {
    const int rows = (share.work.rows + plan.box_rows - 1) & -plan.box_rows;
#pragma unroll 1
    for (int step = share.first_step; step < share.first_step + share.steps;
         ++step, ring.advance()) {
      Stage& stage = ring.stage();
      stage.empty.wait(ring.parity);
      if (!elect_one()) continue;
      stage.full.arrive_expecting(rows * kStepCols * sizeof(bf16));
#pragma unroll 1
      for (int row = 0; row < share.work.rows; row += plan.box_rows) {
#pragma unroll
        for (int col = 0; col < kStepCols; col += kPanelCols) {
          copy_tile(ring.input(col).from(row, 0).base, plan.maps_of(share.work).input,
                    share.work.first_row + row, step * kStepCols + col, stage.full);
        }
      }
    }
  });
}
#endif

// For the block's first warpgroup.
template <class Codes, int kTileRows>
__device__ void produce(const Plan& plan, int warp, Stamp stamp) {
  if (warp == 0) return fetch_weights<Codes>(plan, stamp);
#if __CUDA_ARCH__ >= 900
  if (warp == 3 && elect_one()) {
    const Maps& maps = plan.list.gemm.max_tiles > 0 ? plan.routed : plan.dense;
    prefetch_map(maps.codes);
    prefetch_map(maps.scales);
    if (!plan.gathers) prefetch_map(maps.input);
  }
#endif
  enter_op(stamp);
  if (plan.gathers && warp < 3) gather_input<kTileRows>(plan, threadIdx.x - kWarpSize);
  if (plan.gathers && warp == 3) publish_input(plan);
#if __CUDA_ARCH__ >= 900
  if (!plan.gathers && warp == 1) copy_input(plan);
#endif
}

}  // namespace lockstep::cuda::four_bit
