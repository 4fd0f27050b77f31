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
template <class Shape>
__device__ void request_weights(const Plan& plan, const WorkItem& work, int step,
                                Stage<Shape>& stage, bool arrives) {
  constexpr int kScaleBytes = sizeof(typename Shape::Scale);
  const Maps& maps = plan.maps_of(work);
  const int half_groups = kHalfRows * plan.step_groups;
  const int first_group = (step * Shape::kStepRuns >> plan.run_shift) * kBandRows;
  const L2Hint reuse = work.alone ? L2Hint::kEvictFirst : L2Hint::kNormal;
  if (arrives) {
    stage.full.arrive_expecting(sizeof(stage.codes) +
                                2 * half_groups *
                                    (kScaleBytes + kHasZeroPoints<typename Shape::Codes>));
  }
  __syncwarp();
  if (!elect_one()) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = work.weight_row +
                    half * (plan.list.gemm.gated() ? plan.list.product_of(work).n : kHalfRows);
    // `first` counts the values of a band.
    const auto copy = [&](const auto* to, const CUtensorMap& map, int first) {
      copy_tile(shared_address(to), map, row / kBandRows, first * sizeof(*to) / kByteMapUnit,
                stage.full, reuse);
    };
    copy(stage.codes + half * kHalfRows * Shape::kStepRuns, maps.codes,
         step * Shape::kStepRuns * kBandRows);
    copy(stage.scales + half * half_groups, maps.scales, first_group);
    if (kHasZeroPoints<typename Shape::Codes>)
      copy(stage.zero_points + half * half_groups, maps.zero_points, first_group);
  }
}
#else
// Copies a step's part of the scales or of the zero points, in pieces of 16 bytes.
template <class Shape, class Value>
__device__ void request_groups(const Plan& plan, const WorkItem& work, int step, const Value* from,
                               void* to) {
  constexpr int kPiece = 16 / sizeof(Value);
  const Product& product = plan.list.product_of(work);
  const int band_values = kBandRows * plan.step_groups;
  for (int i = lane() * kPiece; i < kFourBitPanelRows * plan.step_groups; i += kWarpSize * kPiece) {
    const int row = plan.list.weight_row(work, i / band_values * kBandRows + i % kBandRows);
    const int run = step * Shape::kStepRuns + (i % band_values / kBandRows << plan.run_shift);
    copy_async(shared_address(static_cast<Value*>(to) + i),
               from + product.groups.place(row, run, product.k), run * kRunCols < product.k);
  }
}

template <class Shape>
__device__ void request_weights(const Plan& plan, const WorkItem& work, int step,
                                Stage<Shape>& stage, bool arrives) {
  const Product& product = plan.list.product_of(work);
  const int runs = product.k / kRunCols;
  for (int i = lane(); i < stage.kGroups; i += kWarpSize) {
    const int row = i / kBandRows / Shape::kStepRuns * kBandRows + i % kBandRows;
    const int run = i / kBandRows % Shape::kStepRuns;
    const int in_row = step * Shape::kStepRuns + run;
    copy_async(
        shared_address(stage.codes + Shape::place(row, run)),
        static_cast<const uint4*>(product.weights) +
            place_of_run(plan.list.weight_row(work, row), in_row, runs, product.groups.band_shift),
        in_row < runs);
  }
  const GroupScales& groups = product.groups;
  request_groups<Shape>(plan, work, step, static_cast<const Shape::Scale*>(groups.values),
                        stage.scales);
  if (kHasZeroPoints<typename Shape::Codes>)
    request_groups<Shape>(plan, work, step, groups.zero_points, stage.zero_points);
  stage.full.await_copies();
  __syncwarp();
  if (arrives) stage.full.arrive();
}
#endif

template <class Shape>
__device__ void request_tensor_scales(const Plan& plan, const WorkItem& work, Stage<Shape>& stage) {
  const BlockScales& scales = plan.list.product_of(work).scales;
#pragma unroll
  for (int row = lane(), i = 0; i < kFourBitPanelRows / kWarpSize; ++i, row += kWarpSize) {
    copy_float_async(shared_address(stage.factors + row),
                     scales.of_row(plan.list.weight_row(work, row)));
  }
  stage.full.await_copies();
}

template <class Shape>
__device__ void describe(const Plan& plan, const Share& share, Stage<Shape>& stage) {
  const WorkItem& work = share.work;
  const Product& product = plan.list.product_of(work);
  stage.spans = min(share.steps * Shape::kSpans, plan.spans - share.first_step * Shape::kSpans);
  stage.target = {
      static_cast<bf16*>(product.out) + int64_t{work.first_row} * product.n + work.first_col,
      product.n, static_cast<int16_t>(work.rows),
      static_cast<int16_t>(min(product.n - work.first_col, kFourBitPanelRows))};
  stage.share = share;
}

// Unless it needs the routing, it fills the ring before it enters the op. It ends with one more
// stage, without spans.
template <class Shape>
__device__ void fetch_weights(const Plan& plan, Stamp stamp) {
  LateEntry entry{stamp};
  if (plan.list.needs_routing()) entry.enter();
  Ring<Shape> ring{plan, 0, 1};
  Ring<Shape> oldest{plan};
  int in_flight = 0;
  for_shares(plan, [&](const Share& share, const Share& own, bool owns) {
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, ring.advance()) {
      if (ring.parity == 0) entry.enter();
      if (entry.entered) {
        for (; in_flight >= plan.most_in_flight; --in_flight, oldest.advance())
          oldest.stage().full.wait(oldest.parity);
      }
      ++in_flight;
      Stage<Shape>& stage = ring.stage();
      stage.empty.wait(ring.parity);
      const bool last = i == share.steps - 1;
      if (owns && (i == 0 || last)) describe(plan, own, stage);
      if (stage.kTensorScales && last) request_tensor_scales(plan, share.work, stage);
      __syncwarp();
      request_weights(plan, share.work, share.first_step + i, stage, owns);
    }
  });
  entry.enter();
  ring.stage().empty.wait(ring.parity);
  if (lane() != 0) return;
  ring.stage().spans = 0;
  ring.stage().full.arrive();
  ring.stage().full.arrive();
}

// For kGatheringThreads threads, of which eight take a row at a time.
template <class Shape>
__device__ void gather_input(const Plan& plan, int thread) {
  constexpr int kRowsAtOnce = kGatheringThreads / 8;
  constexpr int kStepBytes = Shape::kPanels * kTileRowBytes;
  Ring<Shape> ring{plan, 0, 1};
  for_shares(plan, [&](const Share& share, const auto&... /*others*/) {
    const Product& product = plan.list.product_of(share.work);
    const int rows = share.work.rows - thread / 8;
    int sources[Shape::kTileRows / kRowsAtOnce];
#pragma unroll
    for (int down = 0; down < Shape::kTileRows; down += kRowsAtOnce) {
      sources[down / kRowsAtOnce] =
          down < rows ? plan.list.source_row(share.work, down + thread / 8) : 0;
    }
    const auto* in = static_cast<const std::byte*>(Shape::kFp8 ? product.quantised : product.in);
    const int row_bytes = product.k * (Shape::kFp8 ? 1 : sizeof(bf16));
    int offset = share.first_step * kStepBytes + thread % 8 * 16;
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, offset += kStepBytes, ring.advance()) {
      const uint32_t place = ring.input(0).at(thread / 8, thread % 8 * 8);
      const bool scales = Shape::kFp8 && i == share.steps - 1 && thread % 8 == 0;
      ring.stage().empty.wait(ring.parity);
#pragma unroll
      for (int down = 0; down < Shape::kTileRows; down += kRowsAtOnce) {
        if (down >= rows) break;
        const int row = sources[down / kRowsAtOnce];
        // The compiler would keep each product, in twice the registers.
        const std::byte* source;
        asm volatile("mad.wide.s32 %0, %1, %2, %3;"
                     : "=l"(source)
                     : "r"(row), "r"(row_bytes), "l"(in + offset));
#pragma unroll
        for (int panel = 0; panel < Shape::kPanels; ++panel) {
          copy_async(place + down * kTileRowBytes + panel * plan.panel_bytes,
                     source + panel * kTileRowBytes, offset + panel * kTileRowBytes < row_bytes);
        }
        if (!scales) continue;
        copy_float_async(shared_address(ring.stage().factors + down + thread / 8),
                         plan.input_scales + row);
      }
      ring.stage().gathered.arrive_after_copies();
    }
  });
}

// wgmma may read what threads have copied only after a fence, which would slow every consumer.
template <class Shape>
__device__ void publish_input(const Plan& plan) {
  Ring<Shape> ring{plan};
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
template <class Shape>
__device__ void request_input_scales(const Plan& plan, const WorkItem& work, Stage<Shape>& stage) {
#pragma unroll 1
  for (int row = lane(); row < work.rows; row += kWarpSize) {
    copy_float_async(shared_address(stage.factors + row), plan.input_scales + work.first_row + row);
  }
  stage.full.await_copies();
  __syncwarp();
}

template <class Shape>
__device__ void copy_input(const Plan& plan) {
  Ring<Shape> ring{plan, 0, 1};
  for_shares(plan, [&](const Share& share, const auto&... /*others*/) {
    const int rows = (share.work.rows + plan.box_rows - 1) & -plan.box_rows;
#pragma unroll 1
    for (int step = share.first_step; step < share.first_step + share.steps;
         ++step, ring.advance()) {
      Stage<Shape>& stage = ring.stage();
      stage.empty.wait(ring.parity);
      if (Shape::kFp8 && step == share.first_step + share.steps - 1) {
        request_input_scales(plan, share.work, stage);
      }
      if (!elect_one()) continue;
      stage.full.arrive_expecting(rows * Shape::kPanels * kTileRowBytes);
#pragma unroll 1
      for (int row = 0; row < share.work.rows; row += plan.box_rows) {
#pragma unroll
        for (int panel = 0; panel < Shape::kPanels; ++panel) {
          copy_tile(ring.input(panel).from(row, 0).base, plan.maps_of(share.work).input,
                    share.work.first_row + row,
                    step * Shape::kStepCols + panel * (Shape::kStepCols / Shape::kPanels),
                    stage.full);
        }
      }
    }
  });
}
#endif

// For the block's first warpgroup.
template <class Shape>
__device__ void produce(const Plan& plan, int warp, Stamp stamp) {
  if (warp == 0) return fetch_weights<Shape>(plan, stamp);
#if __CUDA_ARCH__ >= 900
  if (warp == 3 && elect_one()) {
    const Maps& maps = plan.list.gemm.max_tiles > 0 ? plan.routed : plan.dense;
    prefetch_map(maps.codes);
    prefetch_map(maps.scales);
    if (!plan.gathers) prefetch_map(maps.input);
  }
#endif
  enter_op(stamp);
  if constexpr (!Shape::kFp8 || Shape::kLow) {
    if (plan.gathers && warp < 3) gather_input<Shape>(plan, threadIdx.x - kWarpSize);
    if (plan.gathers && warp == 3) publish_input<Shape>(plan);
  }
#if __CUDA_ARCH__ >= 900
  if (!plan.gathers && warp == 1) copy_input<Shape>(plan);
#endif
}

}  // namespace lockstep::cuda::four_bit
