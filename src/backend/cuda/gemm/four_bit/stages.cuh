#pragma once

#include "backend/cuda/attention/panels.cuh"
#include "backend/cuda/gemm/four_bit/codes.cuh"
#include "backend/cuda/gemm/readahead.cuh"
#include "backend/cuda/gemm/shares.cuh"
#include "backend/cuda/hopper.cuh"

// What the warps of the persistent four-bit product share. A stage holds one step: one or two spans
// of 128 columns, of a tile of input and of two halves of weights, gate and up or adjacent rows.
namespace lockstep::cuda::four_bit {

inline constexpr int kHalfRows = kFourBitPanelRows / 2;

// What tells one kernel from another.
template <class Format, int kMostRows, bool kRounded = false>
struct Shape {
  using Codes = Format;
  using Scale = Codes::Scale;

  static constexpr int kTileRows = kMostRows;
  static constexpr bool kFp8 = kRounded;  // Whether the input comes from round_input().
  static constexpr bool kLow = kTileRows <= kFourBitLowTileRows;
  // Whether a step's time depends on its rows. Those in FP8 keep up with memory.
  static constexpr bool kWeighs = kLow && !kFp8;
  // Those in FP8 start too late to prefetch, since their input is rounded first.
  static constexpr bool kReadsAhead = kLow && !kFp8;

  // Long steps spare instructions, but beside a tall input they would leave too few stages.
  static constexpr int kSpans = kLow ? 2 : 1;
  static constexpr int kStepRuns = kSpans * kSpanRuns;
  static constexpr int kStepCols = kSpans * kSpanCols;
  // Of the input. Each has rows of kTileRowBytes.
  static constexpr int kPanels = kSpans * (kFp8 ? 1 : 2);

  // A warp multiplies so many slices of 16 weight rows. Beside many sums, only half as many warps
  // have enough registers.
  static constexpr int kSlices = kLow ? 1 : 2;
  static constexpr int kWarps = kFourBitPanelRows / 16 / kSlices;
  static constexpr int kOwnRows = 2 * kSlices;  // Of a quad.
  static constexpr int kSlotBytes = kTileRows * kFourBitPanelRows * sizeof(float);

  // Within a stage's codes.
  static __device__ int place(int row, int run) {
    return static_cast<int>(place_of_run(row, run, kStepRuns, band_shift_of(kFourBitPanelRows)));
  }
};

// Where an item's sums go.
struct alignas(16) Target {
  bf16* out;
  int stride;
  int16_t rows;
  int16_t cols;
};

// All of a stage but its input, which follows it.
template <class Shape>
struct alignas(kTileAlignment) Stage {
  static constexpr int kGroups = kFourBitPanelRows * Shape::kStepRuns;
  static constexpr bool kTensorScales = std::is_same_v<typename Shape::Codes, Nvfp4>;
  static constexpr int kFactors = kTensorScales ? kFourBitPanelRows
                                  : Shape::kFp8 ? Shape::kTileRows
                                                : 1;

  // These three lie in bands, like those of a matrix with one step's columns.
  uint4 codes[kGroups];
  Shape::Scale scales[kGroups];
  uint8_t zero_points[kHasZeroPoints<typename Shape::Codes> ? kGroups : 16];
  uint8_t row_peaks[Shape::kFp8 ? kFourBitPanelRows : 16];  // In a share's first stage.
  // In a share's last stage: NVFP4's tensor scale for each weight row, or each rounded row's scale.
  float factors[kFactors];
  Barrier full;
  Barrier empty;
  Barrier gathered;  // See publish_input().
  // These three are set only in a share's first stage and its last.
  int spans;  // 0 once the work has run out.
  Target target;
  Share share;
};

// Of one product, from Hopper on.
struct Maps {
  CUtensorMap codes;
  CUtensorMap scales;
  CUtensorMap zero_points;
  CUtensorMap input;  // Unless it is gathered.
};

// The dense and the routed product have the same k and the same groups.
struct Plan {
  Maps dense;
  Maps routed;
  WorkList list;
  Workspace workspace;
  Sharing sharing;
  Readahead readahead;
  // Of low stages. More would only queue, and let some blocks get far ahead of others.
  int most_in_flight;
  int spans;        // Of an item.
  int panel_bytes;  // Of the input.
  int box_rows;     // Of the input, that the copy engine moves at once.
  int stage_bytes;
  int ring_bytes;             // Of all stages.
  int run_shift;              // As in GroupScales.
  int step_groups;            // The scales of a row in one step.
  bool gathers;               // Whether warps copy the input, and not the copy engine.
  const float* input_scales;  // If it is rounded.

  __device__ const Maps& maps_of(const WorkItem& work) const {
    return work.routed ? routed : dense;
  }
};

// The stages, and after them the tables for a rounded input.
extern __shared__ __align__(kTileAlignment) std::byte memory[];

__device__ inline MagnitudeTables& tables_of(const Plan& plan) {
  return *reinterpret_cast<MagnitudeTables*>(memory + plan.ring_bytes);
}

// One warp's place in the ring of stages.
template <class Shape>
struct Ring {
  const Plan& plan;
  int offset = 0;
  int parity = 0;  // Of the barriers' current phase.

  __device__ Stage<Shape>& stage() const {
    return *reinterpret_cast<Stage<Shape>*>(memory + offset);
  }
  __device__ Panels<8> input(int panel) const {
    return {shared_address(&stage() + 1) + panel * plan.panel_bytes};
  }
  __device__ void advance() {
    offset += plan.stage_bytes;
    if (offset < plan.ring_bytes) return;
    offset = 0;
    parity ^= 1;
  }
};

}  // namespace lockstep::cuda::four_bit
