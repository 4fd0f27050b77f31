#pragma once

#include "backend/cuda/gemm/four_bit/stages.cuh"

// Turns a stage's codes into left operands of the tensor cores. A quad has an upper and a lower row
// of each slice: of gate and up, or else all of neighbouring columns of the output.
//
// Both kinds of fragments have these functions:
//   begin()      reads a share's first stage;
//   load_span()  reads a span of any stage;
//   widen()      gives each product of that span in turn, and the slices take turns;
//   factor()     gives what a row's sums lack.
namespace lockstep::cuda::four_bit {

using Operand = uint32_t[4];

inline constexpr int kSpanBytes = kSpanRuns * kBandRows * sizeof(uint4);  // Of a band's codes.

// Which rows of a stage a warp's quads have. Their order spreads each load over all banks.
template <class Shape>
struct QuadRows {
  int warp;
  bool gated;

  // Unless the product is gated, a quad's row `own` is its column own ^ shuffle_of(quad).
  static __device__ int shuffle_of(int quad) { return quad * Shape::kOwnRows / 8 ^ quad % 2; }

  __device__ int first_col(int quad) const {
    return gated ? warp * Shape::kSlices * 8 + quad : (warp * 8 + quad) * Shape::kOwnRows;
  }
  __device__ int past_first_col(int quad, int own) const {
    return gated ? own / 2 * 8 + own % 2 * kHalfRows : own ^ shuffle_of(quad);
  }
  __device__ int operator()(int quad, int own) const {
    return first_col(quad) + past_first_col(quad, own);
  }
};

// A shuffle keeps the compiler from working a value out again in every step.
__device__ inline uint32_t keep(uint32_t value) {
  return __shfl_sync(kWholeWarp, value, lane());
}

// The reverse, for what each share needs once: the compiler keeps no row's place in a register.
__device__ inline int own_quad() {
  unsigned thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread % kWarpSize / 4;
}

// Lane i of a quad reads the scales of run i of a span.
template <class Shape>
class ScaleReader {
 public:
  __device__ ScaleReader(const Plan& plan, QuadRows<Shape> rows)
      : span_groups_(Shape::kSpans > 1 ? plan.step_groups / Shape::kSpans * kBandRows : 0) {
#pragma unroll
    for (int own = 0; own < Shape::kOwnRows; ++own) {
      offsets_[own] =
          keep(sizeof(Scale) * banded_place(rows(lane() / 4, own), lane() % 4 >> plan.run_shift,
                                            plan.step_groups, band_shift_of(kFourBitPanelRows)));
    }
  }

  __device__ RunScales read(const Stage<Shape>& stage, int span, int own) const {
    const auto* scales = reinterpret_cast<const std::byte*>(stage.scales + span * span_groups_);
    RunScales run{*reinterpret_cast<const Scale*>(scales + offsets_[own])};
    if (kHasZeroPoints<typename Shape::Codes>) {
      run.zero_point = stage.zero_points[span * span_groups_ + offsets_[own] / sizeof(Scale)];
    }
    return run;
  }

 private:
  using Scale = Shape::Scale;

  int span_groups_;  // Of a band.
  uint32_t offsets_[Shape::kOwnRows];
};

// For a bfloat16 input, 16 columns at a time.
template <class Shape>
class Bf16Fragments {
 public:
  static constexpr int kProducts = kSpanCols / 16 * Shape::kSlices;

  __device__ Bf16Fragments(const Plan& plan, QuadRows<Shape> rows) : reader_(plan, rows) {
#pragma unroll
    for (int slice = 0; slice < Shape::kSlices; ++slice) {
      const int row = rows(lane() % 8, 2 * slice + lane() / 8 % 2);
      offsets_[slice] = keep(Shape::place(row, lane() / 16) * sizeof(uint4));
    }
  }

  __device__ void begin(const Stage<Shape>& /*stage*/, QuadRows<Shape> /*rows*/) {}

  __device__ void load_span(const Stage<Shape>& stage, int span) {
#pragma unroll
    for (int own = 0; own < Shape::kOwnRows; ++own) {
      scales_[own] = Codes::prepare(reader_.read(stage, span, own));
    }
#pragma unroll
    for (int i = 0; i < 2 * Shape::kSlices; ++i) {
      const int slice = i % Shape::kSlices;
      const int run = i / Shape::kSlices * 2;
      load_matrices(reinterpret_cast<uint32_t (&)[4]>(codes_[slice][run]),
                    shared_address(&stage) + span * kSpanBytes +
                        (offsets_[slice] ^ Shape::place(0, run) * sizeof(uint4)));
    }
  }

  __device__ void widen(int product, Operand& operand) {
    const int slice = product % Shape::kSlices;
    const int run = product / Shape::kSlices / 2;
    const int first_pair = product / Shape::kSlices % 2 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = 2 * slice + i % 2;
      const int pair = first_pair + i / 2;
      if (pair == 0) run_scales_[own] = __shfl_sync(kWholeWarp, scales_[own], run, kSpanRuns);
      operand[i] = Codes::widen(codes_[slice][run][i % 2], pair, run_scales_[own]);
    }
  }

  __device__ float factor(int /*own*/, const float* tensor_scale) const {
    return Codes::row_factor(tensor_scale);
  }

 private:
  using Codes = Shape::Codes;

  ScaleReader<Shape> reader_;
  uint32_t offsets_[Shape::kSlices];              // Where this lane points ldmatrix first.
  uint32_t codes_[Shape::kSlices][kSpanRuns][2];  // Of the upper and the lower row.
  uint32_t scales_[Shape::kOwnRows];              // Prepared.
  uint32_t run_scales_[Shape::kOwnRows];          // Those of the run at hand.
};

// For MXFP4 and an input in FP8, 32 columns at a time. Lane i of a quad has all of run i, so that
// one table serves 32 weights, and round_input() has reordered the input's columns to match.
//
// A weight takes its scale into E4M3, relative to the largest of its row (RowPeaks). That is exact
// for scales down to 2^-14 of the largest.
template <class Shape>
class Fp8Fragments {
 public:
  static constexpr int kProducts = kSpanCols / 32 * Shape::kSlices;

  __device__ Fp8Fragments(const Plan& plan, QuadRows<Shape> rows)
      : reader_(plan, rows), tables_(shared_address(&tables_of(plan))) {
#pragma unroll
    for (int own = 0; own < Shape::kOwnRows; ++own) {
      const int row = rows(lane() / 4, own);
      offsets_[own] = keep(Shape::place(row, lane() % 4) * sizeof(uint4));
    }
  }

  __device__ void begin(const Stage<Shape>& stage, QuadRows<Shape> rows) {
    const int quad = own_quad();
#pragma unroll
    for (int own = 0; own < Shape::kOwnRows; ++own) {
      peak_tables_[own] = tables_ + stage.row_peaks[rows(quad, own)] * sizeof(uint2);
    }
  }

  __device__ void load_span(const Stage<Shape>& stage, int span) {
#pragma unroll
    for (int own = 0; own < Shape::kOwnRows; ++own) {
      const uint32_t scale = reader_.read(stage, span, own).scales;
      tables_of_rows_[own] = *static_cast<const uint2*>(
          __cvta_shared_to_generic(peak_tables_[own] - scale * uint32_t{sizeof(uint2)}));
      reinterpret_cast<uint4&>(codes_[own]) = *reinterpret_cast<const uint4*>(
          reinterpret_cast<const std::byte*>(&stage) + span * kSpanBytes + offsets_[own]);
    }
  }

  __device__ void widen(int product, Operand& operand) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = product % Shape::kSlices * 2 + i % 2;
      operand[i] =
          Mxfp4W4A8::look_up(codes_[own][product / Shape::kSlices], i / 2, tables_of_rows_[own]);
    }
  }

  // A power of two, or 0 if that is too small for a float.
  __device__ float factor(int own, const float* /*tensor_scale*/) const {
    const int peak = (peak_tables_[own] - tables_) / sizeof(uint2);
    return __int_as_float(max(peak - MagnitudeTables::kTopExponent, 0) << 23);
  }

 private:
  ScaleReader<Shape> reader_;
  uint32_t tables_;                        // In shared memory.
  uint32_t offsets_[Shape::kOwnRows];      // Of this lane's run in the first span.
  uint32_t peak_tables_[Shape::kOwnRows];  // Where a row's table for a scale of 0 is.
  uint2 tables_of_rows_[Shape::kOwnRows];
  alignas(16) uint32_t codes_[Shape::kOwnRows][kRunWords];
};

}  // namespace lockstep::cuda::four_bit
