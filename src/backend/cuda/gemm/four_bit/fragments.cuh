#pragma once

#include "backend/cuda/gemm/four_bit/stages.cuh"

// Turns a stage's codes into left operands of the tensor cores. A quad has an upper and a lower row
// of each slice: of gate and up, or else all of neighbouring columns of the output.
//
// Both kinds of fragments have these functions:
//   begin()      comes before the first step of a share;
//   load_step()  and then load_span(), for each span, read a stage;
//   widen()      gives each product of that span in turn, and the slices take turns;
//   rescale()    must see the sums of the steps before, between load_step() and its products;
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

  __device__ void begin() {}
  __device__ void load_step(const Stage<Shape>& /*stage*/) {}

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

  template <class Sums>
  __device__ void rescale(Sums& /*sums*/) {}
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
// A weight takes its scale into E4M3, relative to its row's `peak`: the largest scale so far,
// rounded up so that it seldom moves. That is exact for scales down to 2^-11 of the largest. When a
// peak rises, the row's sums shrink alike, as in an online softmax. Each word of exponents has
// those of a slice's upper and lower row.
template <class Shape>
class Fp8Fragments {
 public:
  static constexpr int kProducts = kSpanCols / 32 * Shape::kSlices;

  __device__ Fp8Fragments(const Plan& plan, QuadRows<Shape> rows)
      : reader_(plan, rows), tables_(reinterpret_cast<const std::byte*>(&tables_of(plan))) {
#pragma unroll
    for (int own = 0; own < Shape::kOwnRows; ++own) {
      const int row = rows(lane() / 4, own);
      offsets_[own] = keep(Shape::place(row, lane() % 4) * sizeof(uint4));
    }
  }

  __device__ void begin() {
    for (uint32_t& peak : peaks_) peak = 0x00030003;
  }

  __device__ void load_step(const Stage<Shape>& stage) {
#pragma unroll
    for (int slice = 0; slice < Shape::kSlices; ++slice) {
      uint32_t peak = earlier_peaks_[slice] = peaks_[slice];
#pragma unroll
      for (int span = 0; span < Shape::kSpans; ++span) {
        scales_[span][slice] = __byte_perm(reader_.read(stage, span, 2 * slice).scales,
                                           reader_.read(stage, span, 2 * slice + 1).scales, 0x5410);
        peak = __vmaxu2(peak, scales_[span][slice]);
      }
      for (const int across : {1, 2})
        peak = __vmaxu2(peak, __shfl_xor_sync(kWholeWarp, peak, across));
      peaks_[slice] = peak | 0x00030003;
    }
  }

  __device__ void load_span(const Stage<Shape>& stage, int span) {
    constexpr uint32_t kLast = (MagnitudeTables::kCount - 1) * 0x00010001;
#pragma unroll
    for (int own = 0; own < Shape::kOwnRows; ++own) {
      const uint32_t offsets =
          __vminu2(peaks_[own / 2] - scales_[span][own / 2], kLast) * sizeof(uint2);
      tables_of_rows_[own] = *reinterpret_cast<const uint2*>(tables_ + half_of(offsets, own));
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

  template <int kBlocks>
  __device__ void rescale(float (&sums)[Shape::kSlices][kBlocks][4]) const {
    bool risen = false;
#pragma unroll
    for (int slice = 0; slice < Shape::kSlices; ++slice)
      risen |= peaks_[slice] != earlier_peaks_[slice];
    if (!Shape::kLow && !__any_sync(kWholeWarp, risen)) return;
#pragma unroll
    for (int own = 0; own < Shape::kOwnRows; ++own) {
      const float ratio = e8m0(127 - half_of(peaks_[own / 2] - earlier_peaks_[own / 2], own));
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) sums[own / 2][i / 2][own % 2 * 2 + i % 2] *= ratio;
    }
  }

  __device__ float factor(int own, const float* /*tensor_scale*/) const {
    return e8m0(half_of(peaks_[own / 2], own) - MagnitudeTables::kTopExponent);
  }

 private:
  static __device__ int half_of(uint32_t word, int own) {
    return own % 2 == 0 ? word & 0xffff : word >> 16;
  }
  // 0 if it is too small for a float.
  static __device__ float e8m0(int exponent) { return __int_as_float(max(exponent, 0) << 23); }

  ScaleReader<Shape> reader_;
  const std::byte* tables_;
  uint32_t offsets_[Shape::kOwnRows];  // Of this lane's run in the first span.
  uint32_t peaks_[Shape::kSlices];
  uint32_t earlier_peaks_[Shape::kSlices];  // Before this step.
  uint32_t scales_[Shape::kSpans][Shape::kSlices];
  uint2 tables_of_rows_[Shape::kOwnRows];
  alignas(16) uint32_t codes_[Shape::kOwnRows][kRunWords];
};

}  // namespace lockstep::cuda::four_bit
