#pragma once

#include "backend/cuda/attention/panels.cuh"
#include "backend/cuda/gemm/four_bit/codes.cuh"
#include "backend/cuda/gemm/shares.cuh"
#include "backend/cuda/hopper.cuh"

// What the warps of the persistent four-bit product share. A stage holds 128 columns of a tile of
// input and of two halves of weights: gate and up, or adjacent rows.
namespace lockstep::cuda::four_bit {

inline constexpr int kHalfRows = kFourBitPanelRows / 2;
inline constexpr int kStepRuns = 4;
inline constexpr int kStepCols = kStepRuns * kRunCols;

// All of a stage but its input, which follows it in two panels.
struct alignas(kTileAlignment) Stage {
  uint4 codes[kFourBitPanelRows][kStepRuns];  // See place_of_run().
  // These two lie in bands, like those of a matrix with Plan::step_groups groups in a row.
  std::byte scales[kFourBitPanelRows * kStepRuns * 2];
  union {
    uint8_t zero_points[kFourBitPanelRows * kStepRuns];  // If there are any.
    float tensor_scales[kFourBitPanelRows];              // NVFP4's, in a share's last stage.
  };
  Barrier full;
  Barrier empty;
  Barrier gathered;         // See publish_input().
  alignas(16) Share share;  // Only in its first stage and its last.
};

// The copy engine's swizzle for rows of 64 bytes.
__device__ inline int place_of_run(int row, int run) {
  return run ^ row / 2 % kStepRuns;
}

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
  int slots;        // How many parts' sums the workspace holds; 0 keeps items whole.
  int steps;        // Of an item.
  int panel_bytes;  // Of the input.
  int box_rows;     // Of the input, that the copy engine moves at once.
  int stage_bytes;
  int ring_bytes;   // Of all stages.
  int run_shift;    // As in GroupScales.
  int step_groups;  // The scales of a row in one step.
  bool has_zero_points;
  bool gathers;  // Whether warps copy the input, and not the copy engine.

  __device__ const Maps& maps_of(const WorkItem& work) const {
    return work.routed ? routed : dense;
  }
};

// One warp's place in the ring of stages.
struct Ring {
  const Plan& plan;
  int offset = 0;
  int parity = 0;  // Of the barriers' current phase.

  __device__ Stage& stage() const {
    extern __shared__ __align__(kTileAlignment) std::byte bytes[];
    return *reinterpret_cast<Stage*>(bytes + offset);
  }
  // The panel that has this column.
  __device__ Panels<8> input(int col) const {
    return {shared_address(&stage() + 1) + col / kPanelCols * plan.panel_bytes};
  }
  __device__ void advance() {
    offset += plan.stage_bytes;
    if (offset < plan.ring_bytes) return;
    offset = 0;
    parity ^= 1;
  }
};

}  // namespace lockstep::cuda::four_bit
