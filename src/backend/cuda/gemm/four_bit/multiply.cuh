#pragma once

#include "backend/cuda/gemm/four_bit/fragments.cuh"
#include "backend/cuda/gemm/four_bit/wgmma.cuh"

// The warps that multiply what the stages hold.
namespace lockstep::cuda::four_bit {

template <class Shape>
class Consumer {
 public:
  __device__ Consumer(const Plan& plan, int warp)
      : ring_{plan},
        rows_{warp, plan.list.gemm.gated()},
        fragments_(plan, rows_),
        first_col_(keep(rows_.first_col(lane() / 4))) {}

  __device__ void run() {
    for (;;) {
      ring_.stage().full.wait(ring_.parity);
      // The shuffles show ptxas that these are uniform.
      const int spans = __shfl_sync(kWholeWarp, ring_.stage().spans, 0);
      const int rows = __shfl_sync(kWholeWarp, ring_.stage().target.rows, 0);
      if (spans == 0) return;
      if constexpr (!LOCKSTEP_HOPPER) {
        multiply_lowest<16, 32, kFourBitLowTileRows>(rows, spans);
      } else if constexpr (Shape::kLow) {
        multiply_lowest<8, 16, 24, 32, 40, 48, kFourBitLowTileRows>(rows, spans);
      } else {
        multiply_lowest<32, 64, 96, kFourBitTileRows>(rows, spans);
      }
    }
  }

 private:
  using Fragments = std::conditional_t<Shape::kFp8, Fp8Fragments<Shape>, Bf16Fragments<Shape>>;

  static constexpr int kSlices = Shape::kSlices;
  static constexpr int kOwnRows = Shape::kOwnRows;
  // Products start in groups, and there are registers for the operands of two.
  static constexpr int kAtOnce = 4;
  static constexpr int kSpanGroups = Fragments::kProducts / kAtOnce;
  using Group = Operand[kAtOnce];

  static __device__ void release(Stage<Shape>& stage) {
    __syncwarp();
    if (lane() == 0) stage.empty.arrive();
  }

  // Waits until at most kPending groups are unfinished.
  template <int kPending>
  static __device__ void wait_for_products() {
#if LOCKSTEP_HOPPER
    wgmma_wait<kPending>();
#endif
  }

  template <int kBlocks>
  static __device__ void finish(float (&sums)[kSlices][kBlocks][4]) {
    wait_for_products<0>();
    pin_registers(reinterpret_cast<float (&)[kSlices * kBlocks * 4]>(sums));
  }

  // Of the step at hand.
  __device__ void widen(int group, Group& operands) {
    if (group % kSpanGroups == 0) fragments_.load_span(ring_.stage(), group / kSpanGroups);
    wait_for_products<1>();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      fragments_.widen(group % kSpanGroups * kAtOnce + i, operands[i]);
      for (uint32_t& word : operands[i]) asm volatile("" : "+r"(word));  // Before the fence.
    }
  }

  // On Hopper it only starts the products.
  template <int kBlocks>
  __device__ void multiply(float (&sums)[kSlices][kBlocks][4], int group,
                           const Group& operands) const {
#if LOCKSTEP_HOPPER
    wgmma_fence();
#endif
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      auto& own = sums[i % kSlices];
      const int piece = (group * kAtOnce + i) / kSlices;  // Of 32 bytes.
#if LOCKSTEP_HOPPER
      // This way of finding the descriptor takes the fewest instructions.
      start_wgmma<Shape::kFp8>(
          reinterpret_cast<float (&)[kBlocks * 4]>(own), operands[i],
          (ring_.input(0).base / 16 + piece % 4 * 2) + piece / 4 * (ring_.plan.panel_bytes >> 4));
#else
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        ring_.input(piece / 4).multiply_transposed(own[block], own[block + 1], operands[i],
                                                   8 * block, piece % 4 * 16);
      }
#endif
    }
#if LOCKSTEP_HOPPER
    wgmma_commit();
#endif
  }

  // It begins at a full stage, and ends at the last one, which it does not release. ptxas allows no
  // product to be under way at the end of a loop.
  template <int kBlocks>
  __device__ void accumulate(float (&sums)[kSlices][kBlocks][4], int spans) {
    Group first;
    fragments_.begin(ring_.stage(), rows_);
    widen(0, first);
#pragma unroll 1
    for (;;) {
      multiply(sums, 0, first);
#pragma unroll
      for (int group = 1; group < Shape::kSpans * kSpanGroups; ++group) {
        if (group % kSpanGroups == 0 && --spans == 0) return finish(sums);
        Group operands;
        widen(group, operands);
        multiply(sums, group, operands);
      }
      if (--spans == 0) return finish(sums);
      Stage<Shape>& earlier = ring_.stage();
      ring_.advance();
      ring_.stage().full.wait(ring_.parity);
      widen(0, first);
      finish(sums);
      release(earlier);
    }
  }

  template <int kBlocks>
  __device__ void apply_factors(float (&sums)[kSlices][kBlocks][4],
                                const Stage<Shape>& last) const {
    const int quad = own_quad();
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const float factor =
          fragments_.factor(own, last.factors + first_col_ + rows_.past_first_col(quad, own));
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& sum = sums[own / 2][i / 2][own % 2 * 2 + i % 2];
        sum *= factor;
        if (Shape::kFp8) sum *= last.factors[lane() % 4 * 2 + i / 2 * 8 + i % 2];
      }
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
    const uint32_t order = 0x3210 ^ 0x2222 * rows_.shuffle_of(lane() / 4);
    if constexpr (kSlices == 1) {
      *reinterpret_cast<uint32_t*>(out) = __byte_perm(low, high, order);
    } else {
      *reinterpret_cast<uint2*>(out) = {__byte_perm(low, high, order),
                                        __byte_perm(high, low, order)};
    }
  }

  template <bool kGated, int kBlocks>
  __device__ void store(const float (&sums)[kSlices][kBlocks][4], const Target& target,
                        const WorkItem& work) const {
    if (first_col_ >= target.cols) return;
    const int first_row = lane() % 4 * 2;
    bf16* first = target.out + (first_row * target.stride + first_col_);
    __builtin_assume(__isGlobal(first));
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int down = i / 2 * 8 + i % 2;
      float values[kOwnRows];
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own)
        values[own] = sums[own / 2][i / 2][own % 2 * 2 + i % 2];
      if (down < target.rows - first_row)
        store_row<kGated>(first + down * target.stride, work, values);
    }
  }

  // One share of at most kRows rows, whose first stage is full. Its description is read from the
  // last stage, since there are no registers to spare for it.
  template <int kRows>
  __device__ __forceinline__ void multiply_share(int spans) {
    float sums[kSlices][kRows / 8][4] = {};
    accumulate(sums, spans);
    Stage<Shape>& last = ring_.stage();
    const Target target = last.target;
    const Share share = last.share;
    apply_factors(sums, last);
    release(last);
    ring_.advance();
    auto& all = reinterpret_cast<float (&)[kSlices * kRows / 8][4]>(sums);
    if (share.parts == 1 ||
        add_parts<Shape::kWarps, Shape::kSlotBytes>(all, share, ring_.plan.workspace, rows_.warp)) {
      rows_.gated ? store<true>(sums, target, share.work) : store<false>(sums, target, share.work);
    }
    __syncwarp();
  }

  // With the first of these heights that holds the rows.
  template <int kRows, int... kHigher>
  __device__ __forceinline__ void multiply_lowest(int rows, int spans) {
    if constexpr (sizeof...(kHigher) > 0) {
      if (rows > kRows) return multiply_lowest<kHigher...>(rows, spans);
    }
    multiply_share<kRows>(spans);
  }

  Ring<Shape> ring_;
  QuadRows<Shape> rows_;
  Fragments fragments_;
  int first_col_;  // Of this quad, within an item.
};

}  // namespace lockstep::cuda::four_bit
