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
__device__ void request_row_peaks(const Plan& plan, const WorkItem& work, Stage<Shape>& stage) {
  const int row = lane() * 16;
  if (row >= kFourBitPanelRows) return;
  copy_async(shared_address(stage.row_peaks + row),
             plan.list.product_of(work).groups.row_peaks + plan.list.weight_row(work, row));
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
#endif

// One warp of the block's first warpgroup. All four go through the shares in the same code, since a
// launch prefetches only the first 64 KiB of a kernel.
template <class Shape>
class Producer {
 public:
  // It sets `busy` with its first request.
  __device__ Producer(const Plan& plan, int warp, int& busy, Stamp stamp)
      : plan_(plan), warp_(warp), busy_(busy), entry_{stamp}, ring_{plan, 0, 1}, oldest_{plan} {}

  __device__ void run() {
#if __CUDA_ARCH__ >= 900
    if (warp_ == 3 && elect_one()) prefetch_maps();
    if (Shape::kReadsAhead && warp_ == 3) plan_.readahead.run_in_warp(busy_);
#endif
    const bool gathers = (!Shape::kFp8 || Shape::kLow) && plan_.gathers;
    if (!gathers && warp_ > 1) return;
    if (plan_.list.needs_routing()) entry_.enter();
    for_shares<Shape::kWeighs>(plan_, [&](const Share& share, const Share& own, bool owns) {
      if (warp_ == 0) return fetch_weights(share, own, owns);
      if (gathers) return warp_ < 3 ? gather_input(share) : publish_input(share);
#if __CUDA_ARCH__ >= 900
      copy_input(share);
#endif
    });
    if (warp_ == 0) finish();
  }

 private:
  // Unless it needs the routing, it fills the ring before it enters the op.
  __device__ void fetch_weights(const Share& share, const Share& own, bool owns) {
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, ++in_flight_, ring_.advance()) {
      if (ring_.parity == 0) entry_.enter();
      Stage<Shape>& stage = ring_.stage();
      stage.empty.wait(ring_.parity);
      const bool last = i == share.steps - 1;
      if (owns && (i == 0 || last)) describe(plan_, own, stage);
      if (Shape::kFp8 && i == 0) request_row_peaks(plan_, share.work, stage);
      if (stage.kTensorScales && last) request_tensor_scales(plan_, share.work, stage);
      if (Shape::kLow && entry_.entered) {
        for (; in_flight_ >= plan_.most_in_flight; --in_flight_, oldest_.advance())
          oldest_.stage().full.wait(oldest_.parity);
      }
      __syncwarp();
      request_weights(plan_, share.work, share.first_step + i, stage, owns);
      if (Shape::kReadsAhead && i == 0 && owns) atomicOr(&busy_, 1);
    }
  }

  // With one more stage, which has no spans.
  __device__ void finish() {
    entry_.enter();
    ring_.stage().empty.wait(ring_.parity);
    if (lane() != 0) return;
    atomicOr(&busy_, 1);
    ring_.stage().spans = 0;
    ring_.stage().full.arrive();
    ring_.stage().full.arrive();
  }

  // For kGatheringThreads threads, of which eight take a row at a time.
  __device__ void gather_input(const Share& share) {
    constexpr int kRowsAtOnce = kGatheringThreads / 8;
    constexpr int kStepBytes = Shape::kPanels * kTileRowBytes;
    const int thread = threadIdx.x - kWarpSize;
    const Product& product = plan_.list.product_of(share.work);
    const int rows = share.work.rows - thread / 8;
    int sources[Shape::kTileRows / kRowsAtOnce];
#pragma unroll
    for (int down = 0; down < Shape::kTileRows; down += kRowsAtOnce) {
      sources[down / kRowsAtOnce] =
          down < rows ? plan_.list.source_row(share.work, down + thread / 8) : 0;
    }
    const auto* in = static_cast<const std::byte*>(Shape::kFp8 ? product.quantised : product.in);
    const int row_bytes = product.k * (Shape::kFp8 ? 1 : sizeof(bf16));
    int offset = share.first_step * kStepBytes + thread % 8 * 16;
    entry_.enter();
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, offset += kStepBytes, ring_.advance()) {
      const uint32_t place = ring_.input(0).at(thread / 8, thread % 8 * 8);
      const bool scales = Shape::kFp8 && i == share.steps - 1 && thread % 8 == 0;
      ring_.stage().empty.wait(ring_.parity);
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
          copy_async(place + down * kTileRowBytes + panel * plan_.panel_bytes,
                     source + panel * kTileRowBytes, offset + panel * kTileRowBytes < row_bytes);
        }
        if (!scales) continue;
        copy_float_async(shared_address(ring_.stage().factors + down + thread / 8),
                         plan_.input_scales + row);
      }
      ring_.stage().gathered.arrive_after_copies();
    }
  }

  // wgmma may read what threads have copied only after a fence, which would slow every consumer.
  __device__ void publish_input(const Share& share) {
    entry_.enter();
#pragma unroll 1
    for (int i = 0; i < share.steps; ++i, ring_.advance()) {
      ring_.stage().gathered.wait(ring_.parity ^ 1);
#if LOCKSTEP_HOPPER
      fence_async_proxy();
#endif
      __syncwarp();
      if (lane() == 0) ring_.stage().full.arrive();
    }
  }

#if __CUDA_ARCH__ >= 900
  __device__ void prefetch_maps() const {
    const Maps& maps = plan_.list.gemm.max_tiles > 0 ? plan_.routed : plan_.dense;
    prefetch_map(maps.codes);
    prefetch_map(maps.scales);
    if (!plan_.gathers) prefetch_map(maps.input);
  }

  __device__ void copy_input(const Share& share) {
    const int rows = (share.work.rows + plan_.box_rows - 1) & -plan_.box_rows;
    entry_.enter();
#pragma unroll 1
    for (int step = share.first_step; step < share.first_step + share.steps;
         ++step, ring_.advance()) {
      Stage<Shape>& stage = ring_.stage();
      stage.empty.wait(ring_.parity);
      if (Shape::kFp8 && step == share.first_step + share.steps - 1) {
        request_input_scales(plan_, share.work, stage);
      }
      if (!elect_one()) continue;
      stage.full.arrive_expecting(rows * Shape::kPanels * kTileRowBytes);
#pragma unroll 1
      for (int row = 0; row < share.work.rows; row += plan_.box_rows) {
#pragma unroll
        for (int panel = 0; panel < Shape::kPanels; ++panel) {
          copy_tile(ring_.input(panel).from(row, 0).base, plan_.maps_of(share.work).input,
                    share.work.first_row + row,
                    step * Shape::kStepCols + panel * (Shape::kStepCols / Shape::kPanels),
                    stage.full);
        }
      }
    }
  }
#endif

  const Plan& plan_;
  int warp_;
  int& busy_;
  LateEntry entry_;
  Ring<Shape> ring_;
  Ring<Shape> oldest_;  // Of the stages whose weights may be on their way.
  int in_flight_ = 0;
};

}  // namespace lockstep::cuda::four_bit
