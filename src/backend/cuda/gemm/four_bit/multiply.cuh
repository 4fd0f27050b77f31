#pragma once

#include "backend/cuda/attention/products.cuh"
#include "backend/cuda/gemm/four_bit/stages.cuh"

// The warps that multiply what the stages hold.
namespace lockstep::cuda::four_bit {

// A warp takes kSlices left operands of the tensor cores, each of 16 weight rows, and a quad an
// upper and a lower row of each: of gate and up, or else all of neighbouring columns of the output.
template <class Codes, int kTileRows>
class Consumer {
 public:
  // Beside many sums, only half as many warps have enough registers.
  static constexpr int kSlices = kTileRows > kFourBitLowTileRows ? 2 : 1;
  static constexpr int kWarps = kFourBitPanelRows / 16 / kSlices;
  static constexpr int kSlotBytes = kTileRows * kFourBitPanelRows * sizeof(float);

  __device__ Consumer(const Plan& plan, int warp) : ring_{plan}, warp_(warp) {
    // A shuffle keeps the compiler from working these out again in every step.
    const auto keep = [](uint32_t value) { return __shfl_sync(kWholeWarp, value, lane()); };
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int row = stage_row(lane() % 8, 2 * slice + lane() / 8 % 2);
      codes_[slice] = keep((row * kStepRuns + place_of_run(row, lane() / 16)) * sizeof(uint4));
    }
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const int place = banded_place(stage_row(lane() / 4, own), lane() % 4 >> plan.run_shift,
                                     plan.step_groups, band_shift_of(kFourBitPanelRows));
      scales_[own] = keep(place * sizeof(Scale));
    }
  }

  __device__ void run() {
    for (;;) {
      ring_.stage().full.wait(ring_.parity);
      // The shuffles show ptxas that these are uniform.
      const int steps = __shfl_sync(kWholeWarp, ring_.stage().share.steps, 0);
      const int rows = __shfl_sync(kWholeWarp, ring_.stage().share.work.rows, 0);
      if (steps == 0) return;
      if constexpr (!LOCKSTEP_HOPPER) {
        multiply_lowest<16, 32, kFourBitLowTileRows>(rows, steps);
      } else if constexpr (kSlices == 1) {
        multiply_lowest<8, 16, 32, kFourBitLowTileRows>(rows, steps);
      } else {
        multiply_lowest<32, 64, 96, kFourBitTileRows>(rows, steps);
      }
    }
  }

 private:
  using Scale = Codes::Scale;
  using Operand = uint32_t[4];

  static constexpr int kOwnRows = 2 * kSlices;  // Of a quad.
  // Of a step. Each takes 16 columns, and the slices take turns.
  static constexpr int kProducts = kStepCols / 16 * kSlices;
  static constexpr int kAtOnce = 4;

  // The warp's weights of one step.
  struct Weights {
    uint32_t codes[kSlices][kStepRuns][2];  // Of the upper and the lower row.
    uint32_t scales[kOwnRows];              // Prepared. Lane i of a quad has run i's.
    uint32_t run_scales[kOwnRows];          // Those of the run at hand.

    // For each product in turn.
    __device__ void widen(int product, Operand& operand) {
      const int slice = product % kSlices;
      const int run = product / kSlices / 2;
      const int first_pair = product / kSlices % 2 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own = 2 * slice + i % 2;
        const int pair = first_pair + i / 2;
        if (pair == 0) run_scales[own] = __shfl_sync(kWholeWarp, scales[own], run, kStepRuns);
        operand[i] = Codes::widen(codes[slice][run][i % 2], pair, run_scales[own]);
        asm volatile("" : "+r"(operand[i]));  // Before the product's fence.
      }
    }
  };

  __device__ bool gated() const { return ring_.plan.list.gemm.gated(); }

  // Unless the product is gated, a quad's row `own` is its column own ^ shuffle_of(quad). That
  // spreads the rows of each ldmatrix over all banks.
  static __device__ int shuffle_of(int quad) { return quad * kOwnRows / 8; }
  __device__ int stage_row(int quad, int own) const {
    if (gated()) return (warp_ * kSlices + own / 2) * 8 + quad + own % 2 * kHalfRows;
    return (warp_ * 8 + quad) * kOwnRows + (own ^ shuffle_of(quad));
  }

  static __device__ void release(Stage& stage) {
    __syncwarp();
    if (lane() == 0) stage.empty.arrive();
  }

  __device__ Weights load_weights() const {
    const Stage& stage = ring_.stage();
    Weights weights;
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      RunScales run{*reinterpret_cast<const Scale*>(stage.scales + scales_[own]), kInt4Middle};
      if (std::is_same_v<Codes, Int4> && ring_.plan.has_zero_points) {
        run.zero_point = stage.zero_points[scales_[own] / sizeof(Scale)];
      }
      weights.scales[own] = Codes::prepare(run);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const int run = i / kSlices * 2;
      load_matrices(reinterpret_cast<uint32_t (&)[4]>(weights.codes[i % kSlices][run]),
                    shared_address(&stage) + (codes_[i % kSlices] ^ run * sizeof(uint4)));
    }
    return weights;
  }

  // On Hopper it only starts the product.
  template <int kBlocks>
  __device__ void multiply(float (&sums)[kBlocks][4], const Operand& weights, int col) const {
#if LOCKSTEP_HOPPER
    // Of tile_descriptor(), only the address changes. This way that takes the fewest instructions.
    const uint32_t address = (ring_.input(0).base / 16 + col % kPanelCols / 8) +
                             col / kPanelCols * (ring_.plan.panel_bytes >> 4);
    uint64_t input;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(input)
        : "r"(address), "r"(static_cast<uint32_t>(tile_descriptor(0) >> 32)));
    wgmma_from_registers<false>(sums, weights, input, /*add=*/true);
#else
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      ring_.input(col).multiply_transposed(sums[block], sums[block + 1], weights, 8 * block,
                                           col % kPanelCols);
    }
#endif
  }

  // Widens kAtOnce products' weights, and starts them.
  template <int kBlocks>
  __device__ void start(float (&sums)[kSlices][kBlocks][4], Weights& weights, int first) const {
    Operand operands[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) weights.widen(first + i, operands[i]);
#if LOCKSTEP_HOPPER
    wgmma_fence();
#endif
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      multiply(sums[(first + i) % kSlices], operands[i], (first + i) / kSlices * 16);
    }
#if LOCKSTEP_HOPPER
    wgmma_commit();
    // There are registers for the weights of two such groups.
    if (kSlices > 1 && first + kAtOnce < kProducts) wgmma_wait<1>();
#endif
  }

  // It begins at a full stage, and ends at the last one, which it does not release. ptxas allows no
  // product to be under way at the end of a loop.
  template <int kBlocks>
  __device__ void accumulate(float (&sums)[kSlices][kBlocks][4], int steps) {
    const auto finish = [&] {
      for (auto& slice : sums) finish_products<0>(slice);
    };
    Weights weights = load_weights();
#pragma unroll 1
    for (;;) {
#pragma unroll
      for (int first = 0; first < kProducts; first += kAtOnce) start(sums, weights, first);
      if (--steps == 0) return finish();
      Stage& earlier = ring_.stage();
      ring_.advance();
      ring_.stage().full.wait(ring_.parity);
      weights = load_weights();
      finish();
      release(earlier);
    }
  }

  // `values` has a sum of each of the quad's rows.
  template <bool kGated>
  __device__ void store_row(bf16* out, const WorkItem& work,
                            const float (&values)[kOwnRows]) const {
    const WorkList& list = ring_.plan.list;
    if (kGated) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        out[8 * slice] =
            __float2bfloat16(list.gate(work, values[2 * slice], values[2 * slice + 1]));
      }
      return;
    }
    const uint32_t low = pack_bf16(values[0], values[1]);
    const uint32_t high = pack_bf16(values[kOwnRows - 2], values[kOwnRows - 1]);
    const uint32_t order = 0x3210 ^ 0x2222 * shuffle_of(lane() / 4);
    if constexpr (kSlices == 1) {
      *reinterpret_cast<uint32_t*>(out) = __byte_perm(low, high, order);
    } else {
      *reinterpret_cast<uint2*>(out) = {__byte_perm(low, high, order),
                                        __byte_perm(high, low, order)};
    }
  }

  template <bool kGated, int kBlocks>
  __device__ void store(const float (&sums)[kSlices][kBlocks][4], const WorkItem& work,
                        const float (&factors)[kOwnRows]) const {
    const Product& product = ring_.plan.list.product_of(work);
    const int col =
        work.first_col + (kGated ? stage_row(lane() / 4, 0) : (warp_ * 8 + lane() / 4) * kOwnRows);
    if (col >= product.n) return;
    const int first_row = lane() % 4 * 2;
    bf16* first =
        static_cast<bf16*>(product.out) + int64_t{work.first_row + first_row} * product.n + col;
    const int rows_left = work.rows - first_row;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int down = i / 2 * 8 + i % 2;
      float values[kOwnRows];
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) {
        values[own] = factors[own] * sums[own / 2][i / 2][own % 2 * 2 + i % 2];
      }
      if (down < rows_left) store_row<kGated>(first + down * product.n, work, values);
    }
  }

  // One share of at most kRows rows, whose first stage is full. Its description is read again from
  // the last stage, since there are no registers to spare for it.
  template <int kRows>
  __device__ __forceinline__ void multiply_share(int steps) {
    float sums[kSlices][kRows / 8][4] = {};
    accumulate(sums, steps);
    Stage& last = ring_.stage();
    const Share share = last.share;
    float factors[kOwnRows];
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      factors[own] = Codes::row_factor(last.tensor_scales + stage_row(lane() / 4, own));
    }
    release(last);
    ring_.advance();
    auto& all = reinterpret_cast<float (&)[kSlices * kRows / 8][4]>(sums);
    if (share.parts == 1 ||
        add_parts<kWarps, kSlotBytes>(all, share, ring_.plan.workspace, warp_)) {
      gated() ? store<true>(sums, share.work, factors) : store<false>(sums, share.work, factors);
    }
    __syncwarp();
  }

  // With the first of these heights that holds the rows.
  template <int kRows, int... kHigher>
  __device__ __forceinline__ void multiply_lowest(int rows, int steps) {
    if constexpr (sizeof...(kHigher) > 0) {
      if (rows > kRows) return multiply_lowest<kHigher...>(rows, steps);
    }
    multiply_share<kRows>(steps);
  }

  Ring ring_;
  int warp_;
  // Offsets within a stage: where this lane points ldmatrix for the first panel's codes, and where
  // its run's scale is for each of its rows.
  uint32_t codes_[kSlices];
  uint32_t scales_[kOwnRows];
};

}  // namespace lockstep::cuda::four_bit
